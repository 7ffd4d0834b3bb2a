"""Tokens with huge activations, on a Llama with a hand-built unit that fires on one token alone."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import shared_data
from numpy.testing import assert_allclose
from quadratic_reference import (
    CONTEXT,
    decoder_mlp,
    evaluated,
    evaluated_linear,
    least_squares,
    outputs,
    padded,
    random_texts,
    silu,
    unexplained,
    with_tokenizer,
)
from toy_transformer import WORDS

import jaxbil
from jaxbil.language import outliers
from jaxbil.language.circuits.tally import BEFORE
from jaxbil.language.model.parts import NO_NORM, Norm
from jaxbil.language.saes import activations
from jaxbil.language.saes.activations import Shards, Spool
from jaxbil.language.text.documents import draw
from jaxbil.language.text.files import documents

HUGE = WORDS.index("q")
TEXTS = random_texts(150)
NEW_TEXTS = [text for text in random_texts(60, seed=1) if text not in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first coordinate of layer 0's stream is zero but on "q", and only the MLP's first unit reads it."""
    folder = with_tokenizer("llama", tmp_path_factory.mktemp("llama"))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    layer = {name.removeprefix("model.layers.0."): array for name, array in weights.items()}
    layer["model.embed_tokens.weight"][:, 0] = 2 * (np.arange(len(WORDS)) == HUGE)
    layer["post_attention_layernorm.weight"][0] = 1
    for name in ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj"):
        layer[f"{name}.weight"][0] = layer[f"{name}.bias"][0] = 0
    layer["mlp.gate_proj.weight"][0, 0] = layer["mlp.up_proj.weight"][0, 0] = 50
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return jaxbil.load_transformer(folder)


@pytest.fixture(scope="module")
def fit(lm):
    return jaxbil.fit_quadratic(lm, 0, TEXTS, tokens=10_000, context=CONTEXT, progress=False)


def usual(lm, texts, point="mlp-in"):
    """Float64 rows for the tokens that should count, and how many others there are."""
    tokens, counted = padded(texts)
    values = np.asarray(lm.activations(tokens, point, 0), np.float64)
    return values[counted & (tokens != HUGE)], np.sum(tokens == HUGE)


def mlp(lm, x):
    return outputs(decoder_mlp(lm, 0), silu, x)


def test_limits_are_four_medians_unless_sizes_vary_widely_or_the_output_is_small_beside_the_stream():
    narrow = np.linspace(0.9, 1.1, 101)
    wide = 10 ** np.linspace(-1, 1, 101)
    sizes = np.stack([10 * narrow, narrow, 100 * wide], 1)
    assert_allclose(outliers.limits_for(sizes, NO_NORM), [40, 10, 100 * 10**3.5], rtol=1e-5)
    assert_allclose(outliers.limits_for(sizes, Norm("rms"))[1], 4, rtol=1e-5)
    sizes[:60, 1:] = 0
    assert np.isinf(outliers.limits_for(sizes, NO_NORM)[1:]).all()


def test_a_fit_and_its_baselines_are_made_and_measured_on_the_other_tokens(lm, fit, caplog):
    x, _ = usual(lm, TEXTS)
    new, left_out = usual(lm, NEW_TEXTS)
    y = mlp(lm, new)
    assert_allclose(evaluated_linear(fit, new), least_squares(x, mlp(lm, x))(new), atol=1e-3 * y.std())
    error = fit.error(NEW_TEXTS)
    assert error["tokens"] == len(new)
    assert f"Left out {left_out} of {len(new) + left_out} tokens" in caplog.text
    for key, predicted in {"": evaluated(fit.form, new), "_linear": evaluated_linear(fit, new)}.items():
        assert error[f"unexplained{key}"] == pytest.approx(unexplained(predicted, y), rel=1e-3)
    assert error["unexplained_mean"] == pytest.approx(unexplained(mlp(lm, x).mean(0), y), rel=1e-3)


def test_plain_activations_lose_the_same_rows(lm):
    tokens, counted = padded(TEXTS)
    everything = np.asarray(lm.activations(tokens, "mlp-in", 0))[counted]
    x, _ = usual(lm, TEXTS)
    fit = jaxbil.fit_quadratic(jaxbil.MLP(**decoder_mlp(lm, 0), activation="silu"), activations=everything)
    error = fit.error(everything)
    assert error["tokens"] == len(x)
    assert error["unexplained_linear"] == pytest.approx(unexplained(least_squares(x, mlp(lm, x))(x), mlp(lm, x)), 1e-3)


def test_edits_that_come_from_a_fit_spare_them_and_the_divergence_leaves_them_out(lm, fit):
    tokens, counted = padded(NEW_TEXTS)
    real = np.asarray(lm.activations(tokens, "mlp-out", 0))
    edited = jaxbil.Circuits(lm, 0, directions=np.ones(12), fit=fit).edited(0)
    for model in (fit.replaced("mean"), edited):
        is_changed = ~np.isclose(model.activations(tokens, "mlp-out", 0), real, rtol=1e-6, atol=1e-6).all(-1)
        assert not is_changed[:, 0].any() and not is_changed[tokens == HUGE].any()
        assert is_changed[counted & (tokens != HUGE)].mean() > 0.99
    before, after = (np.exp(np.asarray(model(tokens), np.float64)) for model in (lm, fit.replaced("mean")))
    before, after = (odds / odds.sum(-1, keepdims=True) for odds in (before, after))
    divergence = np.sum(before * np.log(before / after), -1)[counted & (tokens != HUGE)].mean()
    assert fit.error(NEW_TEXTS)["kl_mean"] == pytest.approx(divergence, rel=1e-3)


def test_scores_and_ablations_leave_them_out(lm, fit):
    direction = np.random.default_rng(0).standard_normal(12)
    circuits = jaxbil.Circuits(lm, 0, directions=direction, fit=fit)
    x, _ = usual(lm, NEW_TEXTS)
    [row] = circuits.correlation(NEW_TEXTS).itertuples()
    assert row.count == len(x)
    expected = np.corrcoef(mlp(lm, x) @ direction, evaluated_linear(fit, x) @ direction)[0, 1]
    assert row.r_linear == pytest.approx(expected, abs=1e-4)
    unedited = circuits.ablate(0, NEW_TEXTS, controls=0).iloc[0]
    highest = np.sort(mlp(lm, x) @ direction)[-unedited["active_tokens"] :]
    assert unedited["activation"] == pytest.approx(highest.mean(), rel=1e-4)


def test_a_prompt_that_ends_on_one_is_refused(lm, fit, monkeypatch):
    expected = usual(lm, ["q b c"])[0][1]
    monkeypatch.setattr(
        "jaxbil.language.model.transformer.refuse_unmasked_padding", lambda *_: pytest.fail("it gave no mask")
    )
    circuits = jaxbil.Circuits(lm, 0, directions=np.ones(12), fit=fit)
    assert_allclose(circuits.input_direction("q b c"), expected, atol=1e-4)
    with pytest.raises(jaxbil.InputError, match="'a b q' ends on a token that has huge activations"):
        circuits.input_direction(["a b c", "a b q"])


@pytest.mark.slow
def test_an_exact_form_is_scored_without_them_too(folder, tmp_path):
    linear = with_tokenizer("llama", tmp_path, hidden_act="linear")
    (linear / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    lm = jaxbil.load_transformer(linear)
    texts = [text for text in NEW_TEXTS if len(text.split()) + 2 <= CONTEXT]
    table = jaxbil.Circuits(lm, 0, directions=np.ones(12)).correlation(texts)
    assert table["count"].tolist() == [len(usual(lm, texts)[0])]


@pytest.mark.slow
def test_saes_do_not_train_on_them(lm, tmp_path):
    spool = Spool(tmp_path, Shards(1, 1024), 12)
    activations.fill(spool, lm, 0, draw(TEXTS, lm.tokenizer, CONTEXT, 10_000).rows(), progress=False)
    largest = np.linalg.norm(usual(lm, TEXTS, "mlp-out")[0], axis=1).max()
    assert np.linalg.norm(spool.shard(0)[:, 1], axis=1).max() < 1.001 * largest


@pytest.mark.slow
def test_both_pages_count_and_name_them_and_no_context_peaks_on_one(folder, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    (tmp_path / "twice.txt").write_text("\n".join(2 * NEW_TEXTS))
    config = jaxbil.QuadraticConfig(model=folder, dataset=tmp_path / "text.txt", context=CONTEXT, fit_tokens=10_000)
    fits = jaxbil.run_experiment(config, tmp_path / "fits")
    tokens, _ = padded(TEXTS)
    cut = sum(len(text.split()) + 2 > CONTEXT for text in TEXTS)
    page = (fits.path / "report.html").read_text()
    assert f"“ q” {np.sum(tokens == HUGE)}" in page
    assert f"Of the {len(TEXTS)} distinct documents drawn, {cut} were cut at the context of 16" in page

    asked = {"layer": 0, "tokens": ["a - b", "b - a"], "ranks": 2, "ablations": 0, "fit": fits.path}
    asked |= {"positions": "all", "precision": 0}
    config = jaxbil.CircuitsConfig(model=folder, dataset=tmp_path / "twice.txt", **asked)
    runs = jaxbil.run_experiment(config, tmp_path / "circuits")
    tokens, counted = padded(NEW_TEXTS)
    count = np.sum(tokens == HUGE)
    page = (runs.path / "report.html").read_text()
    assert f"leaves out {count} tokens of {counted.sum()} for huge activations: “ q” {count}." in page
    assert f"leaves out {len(NEW_TEXTS)} repeats" in page
    assert pd.read_csv(runs.path / "features.csv")["count"].tolist() == [counted.sum() - count] * 2
    assert " q" not in runs.analysis["words"][runs.analysis["contexts_out_tokens"][..., BEFORE]]


# The expected values below are from the activations of transformers in float64.


def stories(part):
    return list(documents(shared_data("tinystories") / f"{part}.jsonl.gz"))


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.real_models
def test_stories_that_begin_with_a_blank_line_do_not_spoil_smollm2s_layer_11():
    texts = [f"\n\n{text}" if number % 20 == 0 else text for number, text in enumerate(stories("valid")[:140])]
    fit = jaxbil.fit_quadratic(jaxbil.load_transformer("HuggingFaceTB/SmolLM2-135M"), 11, texts[:100], context=128)
    error = fit.error(texts[100:], kl_tokens=128)
    assert error["tokens"] == 4979 - 2
    assert_allclose([error["unexplained"], error["unexplained_linear"]], [0.05067, 0.33071], rtol=0.01)


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.real_models
def test_the_first_full_stop_does_not_rule_pythias_layer_2():
    lm = jaxbil.load_transformer("EleutherAI/pythia-70m")
    fit = jaxbil.fit_quadratic(lm, 2, stories("train"))
    held_out = stories("valid")[:80]
    error = fit.error(held_out, kl_tokens=128)
    [r_linear] = jaxbil.Circuits(lm, 2, tokens=" not", fit=fit).correlation(held_out)["r_linear"]
    assert error["tokens"] == 15_446 - 135
    assert_allclose([error["unexplained"], error["unexplained_linear"], r_linear], [0.0179, 0.183, 0.885], rtol=0.02)
