import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import FIXTURES, contents, random_form
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from toy_transformer import CONFIG, TOKENS, reference, write_tokenizer, write_transformer

import jaxbil
from jaxbil import InputError, StorageError, load_sae, load_transformer
from jaxbil.checkpoints import export_model, export_spectrum, recognise
from jaxbil.language.model.transformer import with_added_units
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.tensors import Tensors

SAES = FIXTURES / "saes"
FOLDED = ("gated", "Gated", "rescaled", "expected_average", "interrupted")
RESPELLED = {"saelens-old-topk": {"architecture": "topk"}, "saelens-old-standard": {"normalize_activations": "none"}}
X = np.random.default_rng(0).standard_normal((9, 6))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(found[name], np.asarray(array), strict=True, err_msg=name)


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_transformer_comes_back_as_it_was(tmp_path, dtype, caplog):
    weights = write_transformer(tmp_path / "source", bias=True, gate="silu")
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    save_file(weights, tmp_path / "source" / "model.safetensors")
    write_tokenizer(tmp_path / "source")
    lm = load_transformer(tmp_path / "source", scale_attn=False)

    exported = load_file(export_model(lm, tmp_path / "out"))
    frequencies = [exported.pop(f"transformer.h.{layer}.attn.rotary.inv_freq") for layer in range(2)]
    assert_allclose(frequencies, [[1, 0.01]] * 2)
    assert_same_tensors(exported, weights)
    assert read_config(tmp_path / "out").items() >= CONFIG.items()
    again = load_transformer(tmp_path / "out")
    assert again.config == lm.config
    assert again.tokenizer("a b")["input_ids"] == [1, 3, 4, 2]
    assert "does not know" not in caplog.text


@pytest.mark.parametrize("bias", [False, True])
def test_an_edited_transformer_has_one_hidden_width(tmp_path, bias):
    write_transformer(tmp_path / "source", bias=bias)
    lm = load_transformer(tmp_path / "source")
    edited = with_added_units(lm, 1, random_form(inputs=8, hidden=3, outputs=8))
    export_model(edited, tmp_path / "out")
    assert read_config(tmp_path / "out")["d_hidden"] == 9
    again = load_transformer(tmp_path / "out")  # which checks every shape against the config
    assert_allclose(again(TOKENS), edited(TOKENS), atol=1e-5)
    assert not np.allclose(again(TOKENS), lm(TOKENS), atol=0.1)


def test_a_file_beside_another_model_loads_as_itself(tmp_path):
    weights = write_transformer(tmp_path)
    file = export_model(load_transformer(tmp_path, scale_attn=False), tmp_path / "unscaled.safetensors")
    assert recognise(str(file)) == "transformer"
    assert_allclose(load_transformer(file)(TOKENS[0]), reference(weights, TOKENS[0], scale_attn=False)[0], atol=1e-4)


def source_tensors(folder):
    if (folder / "params.npz").exists():
        return dict(np.load(folder / "params.npz"))
    if (folder / "ae.pt").exists():
        saved = jaxbil.load_torch(folder / "ae.pt")
        return saved.get("ae", saved)
    [file] = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("name", sorted(path.name for path in SAES.iterdir()))
def test_an_sae_goes_back_to_its_library(name, tmp_path, caplog):
    sae = load_sae(SAES / name, **({"input_scale": 0.7} if "expected_average" in name else {}))
    exported = load_file(export_model(sae, tmp_path / "out"))
    source = source_tensors(SAES / name)
    assert jax.tree.map(jax.typeof, exported) == jax.tree.map(jax.typeof, dict(source))
    if not any(word in name for word in FOLDED):
        assert_same_tensors(exported, source)
        for config in (SAES / name).glob("*.json"):
            kept = read_config(SAES / name, config.name) | RESPELLED.get(name, {})
            assert read_config(tmp_path / "out", config.name).items() >= kept.items()

    expected = np.load(SAES / name / "expected.npz")
    for place in (tmp_path / "out", export_model(sae, tmp_path / "one.safetensors")):
        again = load_sae(place)
        assert recognise(str(place)) == "sae"
        assert again.config == sae.config
        assert_allclose(again.encode(expected["x"]), expected["latents"], atol=1e-4, rtol=0)
        assert_allclose(again(expected["x"]), expected["reconstruction"], atol=1e-4, rtol=0)
    assert "does not know" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"encoder_bias": True, "passthrough": 1, "target": ["resid-post", 3]}])
def test_a_tdooms_sae_goes_back_as_it_was_also_after_converting(tmp_path, options):
    shapes = {"w_enc.weight": (4, 2), "w_dec.weight": (2, 4), "b_dec": 2, **({"w_enc.bias": 4} if options else {})}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape).astype(jnp.bfloat16) for name, shape in shapes.items()}
    config = {"point": ["mlp_out", 3], "d_model": 2, "expansion": 2, "k": 1, "lr": 0.1, "kwargs": {}}
    config.update({"bilinear_encoder": False, "encoder_bias": False, **options})
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    jaxbil.save_model(load_sae(tmp_path), tmp_path / "stored")
    assert_same_tensors(load_file(export_model(load_sae(tmp_path / "stored"), tmp_path / "out")), weights)
    assert read_config(tmp_path / "out") == config


def test_folded_bfloat16_weights_are_not_rounded_again(tmp_path):
    folder = shutil.copytree(SAES / "saelens-expected_average_only_in", tmp_path / "source")
    weights = {name: array.astype(jnp.bfloat16) for name, array in source_tensors(folder).items()}
    save_file(weights, folder / "sae_weights.safetensors")
    sae = load_sae(folder, input_scale=0.7)
    exported = load_file(export_model(sae, tmp_path / "out"))
    assert {array.dtype.name for array in exported.values()} == {"float32"}
    assert_array_equal(load_sae(tmp_path / "out")(X), sae(X))


def own_sae(latents=12, **settings):
    shapes = {"encoder": (latents, 6), "decoder": (latents, 6), "encoder_bias": latents, "decoder_bias": 6}
    rng = np.random.default_rng(0)
    return SAE(SAEConfig(**settings), {name: rng.standard_normal(shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"activation": "topk", "k": 3, "point": "mlp-out", "layer": 0}, "sae_weights.safetensors"),
        ({"activation": "topk", "k": 3, "point": "mlp-in", "layer": 0}, "sae_weights.safetensors"),
        ({"activation": "relu", "transcoder": True}, "sae_weights.safetensors"),
        ({"activation": "groupmax", "k": 3, "point": "mlp-in", "layer": 1}, "sae.safetensors"),
        ({"activation": "signed_topk", "k": 9, "point": "mlp-in", "layer": 1}, "model.safetensors"),
    ],
)
def test_an_sae_with_no_source_gets_a_library_that_computes_it(tmp_path, settings, file):
    sae = own_sae(**settings)
    assert export_model(sae, tmp_path / "out").name == file
    export_model(load_sae(tmp_path / "out"), tmp_path / "twice")
    again = load_sae(tmp_path / "twice")
    assert again.config == sae.config
    assert_array_equal(again(X), sae(X))


def test_an_sae_that_no_library_computes(tmp_path):
    with pytest.raises(InputError, match=r"export_model\(sae.weights\(\), path\)"):
        export_model(own_sae(7, activation="signed_topk", k=2), tmp_path / "out")


@pytest.mark.parametrize("name", ["gemma-scope", "dictionary-AutoEncoder"])
def test_a_transcoder_stays_one(tmp_path, name):
    sae = load_sae(SAES / name, transcoder=True)
    export_model(sae, tmp_path / "out")
    assert load_sae(tmp_path / "out").config == sae.config


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_classifier_keeps_what_its_weights_do_not_show(tmp_path, name):
    source = FIXTURES / "torch" / "classifier.pt"
    model = jaxbil.load_classifier(source, residual=True, gate="relu")
    file = export_model(model, tmp_path / name)
    assert_same_tensors(load_file(file), jaxbil.load_torch(source)["model"])
    for place in (file, tmp_path / name):
        assert recognise(str(place)) == "bilinear_mlp"
        again = jaxbil.load_classifier(place)
        assert (again.residual, again.gate) == (True, "relu")


def test_cp_models_and_boolean_nets(tmp_path):
    cp = jaxbil.CPModel(6, 2, rank=3, width=4, variant="gated", rngs=nnx.Rngs(0))
    weights = load_file(export_model(cp, tmp_path / "cp.safetensors"))
    assert_array_equal(jaxbil.CPModel.from_weights(weights)(X), cp(X))
    net = jaxbil.BooleanNet.from_weights(X[:4], X[0, :4], X[:1, :4], b2=[1], embedding=X[:6])
    weights = load_file(export_model(net, tmp_path / "net"))
    assert_array_equal(jaxbil.BooleanNet(weights)(X), net(X))
    assert recognise(str(tmp_path / "net")) == "tensors"
    assert Tensors.open(tmp_path / "net").shapes()["w1"] == (4, 6)


def test_plain_arrays_keep_their_values_shapes_and_dtypes(tmp_path):
    arrays = {
        "transposed": X.T,
        "strided": X[::-2, ::3],
        "repeated": np.broadcast_to(X[0], (3, 6)),
        "scalar": np.float16(2),
        "empty": jnp.zeros((0, 3)),
        "half": jnp.ones(3, jnp.bfloat16),
        "mask": X > 0,
        "numbers": [[1, 2]],
    }
    nested = {"layers": [{"w": X[0], "b": None}, {"w": X[1]}], "swapped": X.astype(">f4")}
    exported = load_file(export_model({**arrays, **nested}, tmp_path / "arrays.safetensors"))
    flat = {"layers.0.w": X[0], "layers.1.w": X[1], "swapped": X.astype(np.float32)}
    assert_same_tensors(exported, {**arrays, **flat})
    (tmp_path / "ordinary").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_spectrum(tmp_path):
    spectrum = jaxbil.decompose(random_form(affine=True), 2)
    exported = load_file(export_spectrum(spectrum, tmp_path / "spectrum.safetensors"))
    assert_same_tensors(exported, {name: array for name, array in vars(spectrum).items() if array is not None})
    by_hand = jaxbil.Spectrum(exported["values"], exported["vectors"])
    assert load_file(export_spectrum(by_hand, tmp_path / "folder")).keys() == {"values", "vectors"}
    with pytest.raises(InputError, match="Call export_spectrum"):
        export_model(spectrum, tmp_path / "other")


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        ({}, "out", "no arrays"),
        ({"name": "text"}, "out", "name holds .* cannot store"),
        ({"key": jax.random.key(0)}, "out", "key must be an array"),
        ({"rows": [[1], [1, 2]]}, "out", "rows must be an array"),
        ({"a.b": X, "a": {"b": X}}, "out", "'a.b' is taken"),
        (random_form(), "out", "got Interaction"),
        ({"x": X}, "out.pt", "End the name in .safetensors"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, model, name, message):
    with pytest.raises(InputError, match=message):
        export_model(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_nothing_is_overwritten(tmp_path, name):
    export_model({"x": X}, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="already exists"):
        export_model({"x": -X}, tmp_path / name)
    assert contents(tmp_path) == before
