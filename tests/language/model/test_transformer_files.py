import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FIXTURES, shared_data
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from toy_transformer import TOKENS, reference, write_tokenizer, write_transformer

import jaxbil
from jaxbil import CheckpointError, load_transformer

QKV = "transformer.h.1.attn.qkv.weight"


@pytest.mark.real_data
def test_the_original_codes_values():
    folder = shared_data("stories-lm")
    lm, expected = load_transformer(folder / "model"), np.load(folder / "expected.npz")
    tokens = expected["tokens"]
    found = {point: lm.activations(tokens, point, 2) for point in ("resid_mid", "mlp_in", "mlp_out")}
    found.update(logits_last=lm(tokens)[:, -1], loss=lm.loss(tokens))
    for side in ("in", "out"):
        sae = jaxbil.load_sae(folder / "scope", layer=2, point=f"mlp-{side}")
        found[f"latents_{side}"] = sae.encode(found[f"mlp_{side}"])
    for name, values in found.items():
        assert_allclose(values, expected[name], atol=1e-4, rtol=0, err_msg=name)

    features, truth = lm.interaction(2).compose(after=sae.weights()["encoder"]), expected["eigenvalues_top4"]
    spectrum = jaxbil.decompose(features, 4, method="iterative")
    assert (np.abs(np.abs(spectrum.values) - np.abs(truth)) <= 1e-3 * np.abs(truth[:, :1])).all()
    assert lm.generate("Once upon a", 1, temperature=0) == "once upon a time"


def test_sharded_bfloat16(tmp_path):
    weights = {name: array.astype(jnp.bfloat16) for name, array in write_transformer(tmp_path).items()}
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    lm = load_transformer(tmp_path, scale_attn=False)
    jaxbil.save_model(lm, tmp_path / "converted")
    for model in (lm, load_transformer(tmp_path / "converted")):
        assert model.weights()[QKV].dtype == jnp.bfloat16
        assert_allclose(model(TOKENS[0]), reference(weights, TOKENS[0], scale_attn=False)[0], atol=1e-4)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match="has no part-1.safetensors"):
        load_transformer(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QKV: None}, f"lacks the tensor {QKV}"),
        ({QKV: np.ones((8, 24), np.float32)}, r"has shape \[8, 24\], where \[24, 8\] is needed"),
        ({QKV: np.ones((24, 8), np.int8)}, "quantised"),
        ({"lm_head.bias": np.ones(20, np.float32)}, "no place for: lm_head.bias"),
    ],
)
def test_wrong_tensors(tmp_path, change, message):
    weights = {**write_transformer(tmp_path), **change}
    save_file({name: array for name, array in weights.items() if array is not None}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{message}"):
        load_transformer(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "header does not match"),
        (lambda data: data.replace(b"[24,8]", b"[99,9]"), "header does not match"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "web page"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    write_transformer(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors .*{message}"):
        load_transformer(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention2": True}, "sets attention2 to True, which jaxbil does not implement"),
        ({"gate": "tanh"}, "sets gate to 'tanh'"),
        ({"n_head": 3}, "heads of even width"),
        ({"n_layer": "2"}, "n_layer must be of type int"),
        ({"n_layer": 10**9}, "n_layer must be from 1 to 1024"),
        ({"n_layer": 3}, "lacks the tensor transformer.h.2"),
        ({"d_model": None}, "lacks 'd_model'"),
    ],
)
def test_bad_settings(tmp_path, options, message):
    write_transformer(tmp_path, **options)
    with pytest.raises(CheckpointError, match=message):
        load_transformer(tmp_path)


def test_unknown_settings_and_tokenizers_are_named(tmp_path):
    write_transformer(tmp_path, sliding_window=4, rotary=False, use_cache=False, transformers_version="5")
    with pytest.raises(CheckpointError, match="does not know: sliding_window, rotary. They"):
        load_transformer(tmp_path)
    write_transformer(tmp_path, use_cache=False, transformers_version="5")
    lm = load_transformer(tmp_path)
    with pytest.raises(CheckpointError, match="tokenizer 'letters' is unknown"):
        lm.generate("a")


def test_loading_imports_no_torch(tmp_path):
    write_transformer(tmp_path)
    write_tokenizer(tmp_path)
    code = (
        "import sys, jaxbil; jaxbil.load_transformer(sys.argv[1]).tokenizer('a'); jaxbil.load_sae(sys.argv[2]);"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path, FIXTURES / "saes" / "dictionary-AutoEncoder"]
    assert subprocess.check_output(command, text=True).strip() == "False"
