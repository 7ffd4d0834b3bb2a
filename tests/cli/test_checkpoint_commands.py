import json

import numpy as np
import pytest
from helpers import FIXTURES, contents
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from toy_transformer import TOKENS, write_tokenizer, write_transformer

import jaxbil
from jaxbil.cli import main

CLASSIFIER = FIXTURES / "torch" / "classifier.pt"


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_convert_a_transformer_with_its_tokenizer(tmp_path, capsys):
    source, stored = tmp_path / "source", tmp_path / "stored"
    write_transformer(source)
    write_tokenizer(source)
    assert run("convert", source, stored, "--no-scale-attn") == 0
    lm = jaxbil.load_transformer(stored)
    assert lm(TOKENS).tolist() == jaxbil.load_transformer(source, scale_attn=False)(TOKENS).tolist()
    assert run("info", stored, "--text", "a b c") == 0
    assert f"{lm.loss([1, 3, 4, 5, 2]):.3f}" in capsys.readouterr().out.splitlines()[-1]

    before = contents(tmp_path)
    assert run("convert", source, stored) == run("convert", source, source) == 2
    assert run("convert", source, tmp_path / "new", "--residual") == 2
    assert contents(tmp_path) == before
    with pytest.raises(jaxbil.CheckpointError, match="Open it with load_transformer"):
        jaxbil.load_sae(stored)


def test_a_pytorch_classifier_converts_and_decomposes(tmp_path):
    expected = np.load(CLASSIFIER.with_suffix(".npz"))
    assert run("convert", CLASSIFIER, tmp_path / "stored", "--residual") == 0
    for model in (jaxbil.load_classifier(CLASSIFIER, residual=True), jaxbil.load_classifier(tmp_path / "stored")):
        assert_allclose(model(expected["x"]), expected["logits"], atol=1e-4)
        assert_allclose(jaxbil.decompose(model.interaction())(expected["x"]), expected["logits"], atol=1e-4)
    with pytest.raises(jaxbil.CheckpointError, match="zip.pt"):
        jaxbil.load_classifier(FIXTURES / "torch" / "zip.pt")


def test_report_on_a_pytorch_classifier(tiny_config, tmp_path, capsys):
    assert run("report", CLASSIFIER) == run("report", CLASSIFIER, "--dataset=mnist_sample", "--out", tmp_path) == 2
    assert "maps 20 inputs to 3 classes" in capsys.readouterr().err
    assert run("report", CLASSIFIER, "--dataset", tiny_config.dataset, "--residual", "--out", tmp_path) == 0
    runs, (x, y) = jaxbil.load_runs(tmp_path), jaxbil.load_dataset(tiny_config.dataset).test
    logits = np.asarray(jaxbil.load_classifier(CLASSIFIER, residual=True)(x))
    assert_allclose(runs.model()(x), logits)
    assert_allclose(runs.analysis["explained_logits"][0, 0], logits[0], atol=1e-4)
    assert runs.table.accuracy[0] == runs.analysis["truncation_input"][0, -1] == np.mean(logits.argmax(1) == y)
    assert "Single predictions" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("mnist_sample", "train_examples 10000"),
        (FIXTURES / "saes" / "saelens-old-topk", "activation topk k 3"),
        (FIXTURES / "saes" / "dictionary-BatchTopKSAE" / "ae.pt", "kind sae"),
        (FIXTURES / "saes" / "gemma-scope", "encoder [12, 6] float32"),
        (CLASSIFIER, "kind bilinear_mlp"),
        (FIXTURES / "torch" / "legacy.pt", "transposed [6, 4]"),
    ],
)
def test_info(path, shown, capsys):
    assert run("info", path) == 0
    assert shown in " ".join(capsys.readouterr().out.split())


def test_info_on_a_run_and_on_nothing(tiny_run, tmp_path, capsys):
    assert run("info", tiny_run.path) == 0
    assert "Rank (embedding)" in capsys.readouterr().out
    assert run("info", tmp_path) == run("info", tmp_path / "nowhere") == 2


@pytest.mark.parametrize(
    ("names", "config"),
    [
        (["embed.weight", "body.weight"], None),
        (["embed.weight", "blocks.0.weight", "head.weight", "norm.weight"], None),
        (["exp_avg"], {"n_layer": 2, "d_hidden": 6}),
        (["transformer.wte.weight"], {"n_layer": 2, "n_embd": 8}),
        (["encoder.weight"], {"learning_rate": 0.1}),
    ],
)
def test_info_lists_tensors_that_only_resemble_a_model(tmp_path, capsys, names, config):
    save_file({name: np.ones((2, 3), np.float32) for name in names}, tmp_path / "weights.safetensors")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert run("info", tmp_path / "weights.safetensors") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == sorted(names)


def test_info_lists_an_npz_that_only_resembles_an_sae(tmp_path, capsys):
    np.savez(tmp_path / "params.npz", W_enc=np.ones((2, 3)))
    assert run("info", tmp_path / "params.npz") == 0
    assert capsys.readouterr().out.split(maxsplit=1) == ["W_enc", "[2, 3]\n"]


def test_the_user_says_that_it_is_a_transcoder(tmp_path):
    assert run("convert", FIXTURES / "saes" / "gemma-scope", tmp_path / "stored", "--transcoder") == 0
    assert jaxbil.load_sae(tmp_path / "stored").config.transcoder
