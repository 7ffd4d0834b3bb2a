"""Weights that are not finite, and files past a limit, through every loader."""

import json
import pickle
import shutil
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from families import altered
from helpers import FIXTURES
from safetensors.numpy import load_file, save_file
from toy_transformer import write_tokenizer, write_transformer

from jaxbil import CheckpointError, StorageError, load_classifier, load_sae, load_torch, load_transformer, save_model
from jaxbil.language.circuits.outputs import load_directions
from jaxbil.language.model.transformer import Transformer

FACTORS = {f"{side}.weight": np.ones((2, 3), np.float32) for side in ("left", "right")}


def spoil(path, name, value, dtype=np.float32):
    weights = load_file(path)
    weights[name] = weights[name].astype(dtype)
    weights[name].flat[-1] = value
    save_file(weights, path)


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, np.float32), (np.inf, np.float16), (np.nan, jnp.bfloat16)])
def test_a_weight_that_is_not_finite_is_named(tmp_path, monkeypatch, value, dtype):
    monkeypatch.setattr("jaxbil.storage.tensors._CHECKED_AT_ONCE", 4)
    altered("llama", tmp_path / "llama")
    write_transformer(tmp_path / "bilinear")
    shutil.copytree(FIXTURES / "saes/sparsify-topk", tmp_path / "sae")
    save_file(FACTORS, tmp_path / "net.safetensors")
    for file, name, load in [
        ("llama/model.safetensors", "model.layers.1.mlp.down_proj.weight", load_transformer),
        ("bilinear/model.safetensors", "transformer.h.0.attn.o.weight", load_transformer),
        ("sae/sae.safetensors", "b_dec", load_sae),
        ("net.safetensors", "left.weight", load_classifier),
        ("net.safetensors", "left.weight", lambda path: load_directions(path, 3)),
    ]:
        spoil(tmp_path / file, name, value, dtype)
        with pytest.raises(CheckpointError, match=f"{file}, {name} holds NaN or infinity"):
            load(tmp_path / file)


def test_a_converted_model_is_checked_too(tmp_path):
    write_transformer(tmp_path)
    lm = load_transformer(tmp_path)
    save_model(lm, tmp_path / "sound")
    weights = {**lm.weights(), "lm_head.weight": lm.weights()["lm_head.weight"].at[3, 3].set(-np.inf)}
    save_model(Transformer(lm.config, weights, lm._tokenizer), tmp_path / "spoilt")
    with pytest.raises(CheckpointError, match="lm_head.weight holds NaN or infinity"):
        load_transformer(tmp_path / "spoilt")

    path = tmp_path / "sound/model.json"
    manifest = json.loads(path.read_text())
    for change, error, message in [
        ({"n_layer": 1025}, CheckpointError, "n_layer must be from 1 to 1024"),
        ({"n_layer": 1}, StorageError, "disagree about transformer.h.1"),
        ({"n_vocab": 99}, StorageError, "disagree about lm_head.weight"),
    ]:
        path.write_text(json.dumps({**manifest, "settings": {**manifest["settings"], **change}}))
        with pytest.raises(error, match=message):
            load_transformer(path.parent)
    path.write_text("[" * 10**5)
    with pytest.raises(StorageError, match="nested more than"):
        load_transformer(path.parent)


def test_no_direction_is_passed_over(tmp_path, monkeypatch):
    np.save(tmp_path / "one.npy", [1, np.nan, 0])
    with pytest.raises(CheckpointError, match="one holds NaN"):
        load_directions(tmp_path / "one.npy", 3)
    np.savez(tmp_path / "some.npz", **{"probe.weight": np.eye(3), "probe.bias": np.ones(3), "gender.bias": np.ones(3)})
    assert list(load_directions(tmp_path / "some.npz", 3)) == [*(f"probe.weight[{n}]" for n in range(3)), "gender.bias"]
    monkeypatch.setattr("jaxbil.language.circuits.outputs.load_torch", lambda _: {"probe": FACTORS, "mean": np.ones(3)})
    with pytest.raises(CheckpointError, match="and mean beside it"):
        load_directions(tmp_path / "mixed.pt", 3)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "tokenizer_config.json", "special_tokens_map.json"]
)
@pytest.mark.parametrize(
    ("depth", "padding", "message"),
    [(40, 0, "nested"), (10**5, 0, "nested"), (150_000, 0, "lists and objects"), (1, 16, "exceeds")],
)
def test_json_that_is_too_deep_or_too_large(tmp_path, name, depth, padding, message):
    write_tokenizer(altered("llama-tied-bfloat16-sharded", tmp_path))
    (tmp_path / name).write_text('{"top_k": ' + "[" * depth + "]" * depth + " " * padding * 10**6 + "}")
    with pytest.raises(CheckpointError, match=f"{name} .*{message}"):
        load_transformer(tmp_path).tokenizer("a")


def test_too_many_tensors_or_layers_or_too_wide_an_identity(tmp_path):
    path = tmp_path / "net.safetensors"
    one = np.ones((1, 1), np.float32)
    for tensors, header, message in [
        (FACTORS, {"note": " " * 3 * 10**6}, "header of over 3 MB"),
        ({str(index): one for index in range(16_385)}, None, "more than 16,384 tensors"),
        ({f"{index}.{name}": one for index in range(1025) for name in FACTORS}, None, "1,025 layers"),
        (dict.fromkeys(FACTORS, np.ones((1, 10**6), np.float32)), None, "identity of width 1,000,000"),
    ]:
        save_file(tensors, path, header)
        with pytest.raises(CheckpointError, match=message):
            load_classifier(path)


def test_archives_that_unpack_hugely(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbil.storage.torch_file._ALWAYS_UNPACKED", 10**5)
    np.savez_compressed(tmp_path / "dense.npz", rows=np.random.default_rng(0).normal(size=(100, 1000)))
    assert len(load_directions(tmp_path / "dense.npz", 1000)) == 100
    np.savez_compressed(tmp_path / "zeros.npz", rows=np.zeros((100, 1000)))
    with pytest.raises(CheckpointError, match="zeros.npz unpacks to .* 20 times its size"):
        load_directions(tmp_path / "zeros.npz", 1000)

    with zipfile.ZipFile(FIXTURES / "torch/zip.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    repeated = members["zip/data.pkl"].replace(b"K\x03K\x02\x86", b"J\x00\x00\x00\x01K\x02\x86")
    monkeypatch.setattr("jaxbil.storage.torch_file._MOST_OPERATIONS", 10**5)
    for changes, compression, message in [
        ({"zip/data/0": bytes(10**6)}, zipfile.ZIP_DEFLATED, "unpacks to"),
        ({"zip/data.pkl": repeated}, zipfile.ZIP_STORED, "unpacks to"),
        ({}, zipfile.ZIP_BZIP2, "a compression that neither"),
        ({"zip/data.pkl": pickle.dumps([None] * 10**5, 2)}, zipfile.ZIP_STORED, "too many Python objects"),
        ({"zip/data.pkl": b"\x80\x02" + b"ca\nb\n" * 10_001 + b"."}, zipfile.ZIP_STORED, "too many Python objects"),
    ]:
        with zipfile.ZipFile(tmp_path / "file.pt", "w", compression) as archive:
            for name, content in {**members, **changes}.items():
                archive.writestr(name, content)
        with pytest.raises(CheckpointError, match=message):
            load_torch(tmp_path / "file.pt")
