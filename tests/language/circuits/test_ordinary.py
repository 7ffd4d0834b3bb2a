"""`Circuits` on models whose MLPs are not bilinear, against the real MLP in float64."""

import functools

import numpy as np
import ordinary
import pytest
from helpers import reference_matrices
from numpy.testing import assert_allclose
from ordinary import LAYER, fitted_model, least_squares, random_rows, random_texts, tokens_of
from planted import make_sae

import jaxbil
from jaxbil import Circuits, InputError, NotQuadraticError
from jaxbil.language.model.transformer import Transformer

FITTED, ANALYSED = random_texts(24, 0), random_texts(16, 1)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return functools.cache(lambda case: fitted_model(case, tmp_path_factory.mktemp(case), FITTED))


def at(lm, point, texts=ANALYSED, layer=LAYER):
    return ordinary.at(lm, point, texts, layer)


def leading_terms(form, feature, rank):
    values, vectors = np.linalg.eigh(reference_matrices(form)[feature])
    kept = np.argsort(-np.abs(values))[:rank]
    return lambda x: (x @ vectors[:, kept]) ** 2 @ values[kept]


def r(a, b):
    return np.corrcoef(a, b)[0, 1]


@pytest.mark.slow
def test_each_rank_has_its_own_best_linear_term(fitted):
    lm, fit = fitted("gpt2")
    directions = random_rows(3, 12)
    circuits = Circuits(lm, LAYER, directions=directions, fit=fit)
    table = circuits.correlation(ANALYSED, ranks=[5])
    x = at(lm, "mlp-in")
    fit_x = at(lm, "mlp-in", FITTED)

    assert table["count"].tolist() == [len(x)] * 3
    for feature, direction in enumerate(directions):
        true = at(lm, "mlp-out") @ direction
        fit_y = at(lm, "mlp-out", FITTED) @ direction
        expected = {"r_linear": r(true, least_squares(fit_x, fit_y)(x)), "r_fit": r(true, fit.form(x) @ direction)}
        for rank in (1, 2, 5):
            terms = leading_terms(circuits.form, feature, rank)
            expected[f"r_rank_{rank}"] = r(true, terms(x) + least_squares(fit_x, fit_y - terms(fit_x))(x))
        assert table.loc[feature, list(expected)].to_dict() == pytest.approx(expected, abs=2e-3)
        assert expected["r_linear"] + 0.01 < expected["r_fit"] < 0.999  # so the truth cannot have been the fit


@pytest.mark.parametrize("normalize", [None, "layer_norm"])
@pytest.mark.slow
def test_features_behind_norms_take_each_tokens_true_scale(fitted, normalize):
    lm, fit = fitted("gemma2")
    encoder = random_rows(8, 12)
    sae = make_sae(encoder, encoder, "mlp-out", bias=0.1, normalize=normalize)
    circuits = Circuits(lm, LAYER, sae, fit=fit)
    table = circuits.correlation(ANALYSED)

    raw = at(lm, "mlp-raw")
    real = at(lm, "mlp-out")
    gain = 1 + np.asarray(lm.weights()[f"model.layers.{LAYER}.post_feedforward_layernorm.weight"])
    guess = gain * fit.form(at(lm, "mlp-in")) / np.sqrt(np.mean(raw**2, 1, keepdims=True) + 0.05)
    if normalize:
        guess = (guess - guess.mean(1, keepdims=True)) / real.std(1, keepdims=True)
    latents = np.asarray(sae.encode(real))
    assert table["count"].tolist() == (latents > 0).sum(0).tolist()
    for feature, on in enumerate(latents.T > 0):
        expected = r(latents[on, feature], guess[on] @ encoder[feature]) if on.sum() >= 5 else np.nan
        assert_allclose(table["r_fit"][feature], expected, atol=1e-3)
    assert table["r_fit"].count() >= 6
    assert circuits.faithfulness(ANALYSED)["eigenpair_error"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *("neo", "olmo2", "olmo3", "smollm3", "Phi-4-mini-instruct", "qwen3_5"),
        *("nanogpt-swiglu-difference", "nanogpt-relu-softmax"),
    ],
)
def test_a_fit_on_packed_text_beats_the_linear_map_on_other_text(fitted, case):
    lm, fit = fitted(case)
    x, y = at(lm, "mlp-in"), at(lm, "mlp-raw")
    linear = least_squares(at(lm, "mlp-in", FITTED), at(lm, "mlp-raw", FITTED))
    assert np.var(y - fit.form(x), 0).sum() < np.var(y - linear(x), 0).sum() / 2


@pytest.mark.parametrize("case", ["gpt2", "gemma2"])
def test_a_differences_direction_gives_its_logit_through_the_final_norm(fitted, case):
    lm, fit = fitted(case)
    circuits = Circuits(lm, LAYER, tokens="c - d", fit=fit)
    c, d = lm.tokenizer.convert_tokens_to_ids(["c", "d"])
    logits = np.asarray(lm(tokens_of(lm, ANALYSED)), np.float64)[:, 1:].reshape(-1, 20)
    final = at(lm, "resid-post", layer=1)
    if case == "gemma2":
        logits = 4 * np.arctanh(logits / 4)  # undoes the soft cap
        size = np.sqrt(np.mean(final**2, 1) + 0.05)
    else:
        size = np.sqrt(final.var(1) + 0.05)

    read = final @ np.asarray(circuits._site.outputs.readout).T / size[:, None]
    expected = np.c_[logits[:, c] - logits[:, d]]
    assert_allclose(read - read.mean(0), expected - expected.mean(0), atol=1e-3)  # the norm's bias adds a constant


@pytest.mark.slow
def test_a_transcoders_features_are_outputs_and_its_error_stands_beside_the_fits(fitted):
    lm, fit = fitted("gpt2")
    encoder, decoder = np.split(random_rows(16, 12), 2)
    transcoder = make_sae(encoder, decoder, "mlp-in", transcoder=True)
    circuits = Circuits(lm, LAYER, transcoder, fit=fit)
    x = at(lm, "mlp-in")
    y = at(lm, "mlp-out")

    on = np.asarray(transcoder.encode(x))[:, 3] > 0
    expected = r(y[on] @ decoder[3], fit.form(x[on]) @ decoder[3])
    assert circuits.correlation(ANALYSED)["r_fit"][3] == pytest.approx(expected, abs=1e-3)
    checks = circuits.faithfulness(ANALYSED)
    for name, stand_in in {"unexplained_out": transcoder, "fit_unexplained": fit.form}.items():
        assert checks[name] == pytest.approx(np.mean((np.asarray(stand_in(x)) - y) ** 2) / y.var(0).mean(), rel=1e-3)


@pytest.mark.parametrize("point", ["mlp-normed", "resid-mid"])
def test_nothing_is_lost_through_a_perfect_sae_before_a_layer_norms_gain(fitted, point):
    lm, fit = fitted("gpt2")
    both = np.vstack([np.eye(12), -np.eye(12)])
    circuits = Circuits(lm, LAYER, sae_in=make_sae(both, both, point, "relu"), directions=random_rows(3, 12), fit=fit)
    assert circuits.faithfulness(ANALYSED)["lost_through_input"] == pytest.approx(0, abs=1e-6)


def test_an_edit_changes_the_real_mlp_by_the_eigenpairs_terms_alone(fitted):
    lm, fit = fitted("gpt2")
    circuits = Circuits(lm, LAYER, tokens="c", fit=fit)
    edited = circuits.edited(0)
    direction = np.asarray(circuits._site.outputs.readout[0], np.float64)
    terms = leading_terms(circuits.form, 0, 2)
    fit_x = at(lm, "mlp-in", FITTED)
    removed = terms(at(lm, "mlp-in") - fit_x.mean(0)) - terms(fit_x - fit_x.mean(0)).mean()

    change = at(edited, "mlp-out") - at(lm, "mlp-out")
    assert_allclose(change, -np.outer(removed, direction) / (direction @ direction), atol=2e-3)
    tokens = tokens_of(lm, ANALYSED)
    assert_allclose(edited(tokens)[:, 0], lm(tokens)[:, 0], atol=1e-6)

    table = circuits.ablate(0, ANALYSED, controls=1, positions="all").set_index("edit")
    output = at(lm, "mlp-out") @ direction
    on = output > np.quantile(output, 0.9)
    for name, model in {"none": lm, "eigenpairs": edited}.items():
        logits = np.asarray(model(tokens), np.float64)[:, 1:].reshape(-1, 20)[on]
        log_p = logits[:, lm.tokenizer.convert_tokens_to_ids("c")] - np.log(np.exp(logits).sum(1))
        assert table["log_probability"][name] == pytest.approx(log_p.mean(), abs=1e-4)
        change = log_p.mean() - table["log_probability"]["none"]
        assert table["log_probability_change"][name] == pytest.approx(change, abs=1e-4)
    fitted_output = np.asarray(circuits.form(at(lm, "mlp-in")))[:, 0] - float(circuits.form(fit_x).mean())
    assert table["activation"]["whole fit"] == pytest.approx((output - fitted_output)[on].mean(), abs=1e-3)
    assert table.index.tolist() == ["none", "eigenpairs", "random", "whole fit", "whole fit, random"]


def test_weights_that_a_layer_norm_never_reaches_change_no_eigenvalue(fitted):
    lm, fit = fitted("gpt2")
    weights = {name: np.array(array) for name, array in lm.weights().items()}
    block = f"transformer.h.{LAYER}."
    unreached = np.outer(1 / weights[block + "ln_2.weight"], random_rows(1, lm.config.d_hidden))
    weights[block + "mlp.c_fc.weight"] += unreached
    weights[block + "mlp.c_fc.bias"] -= weights[block + "ln_2.bias"] @ unreached
    same = Transformer(lm.config, weights, lm._tokenizer)
    assert_allclose(at(same, "mlp-out"), at(lm, "mlp-out"), atol=1e-4)

    first = Circuits(lm, LAYER, tokens="c", fit=fit).form
    second = Circuits(same, LAYER, tokens="c", fit=jaxbil.fit_quadratic(same, LAYER, FITTED, context=16)).form
    assert_allclose(reference_matrices(second), reference_matrices(first), atol=1e-3)
    x = at(lm, "mlp-in")
    assert_allclose(Circuits(lm, LAYER, directions=np.eye(12), fit=fit).form(x), fit.form(x), atol=1e-4)


def test_a_fit_is_needed_and_must_be_of_that_mlp(fitted):
    lm, fit = fitted("gpt2")
    with pytest.raises(NotQuadraticError, match="fit_quadratic"):
        Circuits(lm, LAYER, tokens="c")
    with pytest.raises(InputError, match="of layer 0"):
        Circuits(lm, 1, tokens="c", fit=fit)
    with pytest.raises(InputError, match="another model"):
        Circuits(fitted("gemma2")[0], LAYER, tokens="c", fit=fit)
    with pytest.raises(InputError, match="not one token"):
        Circuits(lm, LAYER, tokens="c d", fit=fit)
    with pytest.raises(InputError, match="one kind of output"):
        Circuits(lm, LAYER, fit=fit)


@pytest.mark.slow
def test_repeats_and_text_that_the_fit_has_seen_enter_no_score(fitted):
    lm, fit = fitted("gpt2")
    circuits = Circuits(lm, LAYER, directions=random_rows(3, 12), fit=fit)
    expected = circuits.correlation(ANALYSED, ranks=[5])
    assert circuits.correlation([*FITTED[:2], *ANALYSED, *ANALYSED[:9]], ranks=[5]).equals(expected)
    with pytest.raises(jaxbil.DataError, match="other text than the fit's own"):
        circuits.correlation(FITTED)
