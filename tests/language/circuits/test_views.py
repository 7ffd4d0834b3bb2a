"""A direction's views and nonlinear shares, against float64 and planted products, and the verdicts on them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from helpers import reference_matrices
from numpy.testing import assert_allclose
from ordinary import LAYER, at, fitted_model, least_squares, random_rows, random_texts, tokens_of
from planted import FEATURE, WIDTH, planted, stories
from scipy import stats

import jaxbil
from jaxbil import Circuits, InputError
from jaxbil.language.circuits import views
from jaxbil.language.circuits.pages import verdict
from jaxbil.language.circuits.site import carriers
from jaxbil.language.circuits.whitening import Whitening
from jaxbil.language.model.transformer import parts_of

FITTED, ANALYSED = random_texts(48, 0), random_texts(24, 1)


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def model(request, tmp_path_factory):
    return fitted_model(request.param, tmp_path_factory.mktemp(request.param), FITTED)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_shares_and_their_interval_match_float64(model):
    lm, fit = model
    [direction] = random_rows(1, 12)
    circuits = Circuits(lm, LAYER, directions=direction, fit=fit)
    found = circuits.correlation(ANALYSED, ranks=[5]).iloc[0]
    x, fit_x = at(lm, "mlp-in", ANALYSED), at(lm, "mlp-in", FITTED)
    true, fit_y = at(lm, "mlp-out", ANALYSED) @ direction, at(lm, "mlp-out", FITTED) @ direction
    missed = true - least_squares(fit_x, fit_y)(x)

    def errors(vectors):
        squares, fit_squares = (((one - fit_x.mean(0)) @ vectors.T) ** 2 for one in (x, fit_x))
        linear = least_squares(fit_x, fit_squares)
        terms = fit_squares - linear(fit_x)
        gram = terms.T @ terms
        weights = np.linalg.solve(gram + np.diag(gram.diagonal()) * 10 / len(fit_x), terms.T @ fit_y)
        return missed - (squares - linear(x)) @ weights

    matrix = reference_matrices(circuits.form)[0]
    root = scipy.linalg.sqrtm(np.cov(fit_x.T) + 1e-6 * np.eye(12)).real
    by_view = {"refined": circuits.pairs(0, "refined", 5).vectors}
    for view, basis in {"weights": np.eye(12), "whitened": root}.items():
        values, rotation = np.linalg.eigh(basis @ matrix @ basis)
        by_view[view] = np.linalg.solve(basis, rotation[:, np.argsort(-np.abs(values))]).T
    for rank in (1, 2, 5):
        shares = {view: 1 - errors(vectors[:rank]).var() / missed.var() for view, vectors in by_view.items()}
        assert {view: found[f"nonlinear_share_{view}_{rank}"] for view in shares} == pytest.approx(shares, abs=3e-3)
        assert found[f"nonlinear_share_{rank}"] == pytest.approx(max(shares.values()), abs=3e-3)
    assert found["nonlinear_share_random_2"] < found["nonlinear_share_2"]

    best = min((errors(vectors[:2]) for vectors in by_view.values()), key=np.var)
    assert found["r_best_2"] == pytest.approx(np.sqrt(1 - best.var() / true.var()), abs=1e-3)
    above, below = (((one - one.mean()) ** 2).reshape(len(ANALYSED), -1).sum(1) for one in (best, missed))
    without = 1 - (above.sum() - above) / (below.sum() - below)
    ends = stats.t.interval(0.95, len(above) - 1, found["nonlinear_share_2"], np.sqrt((len(above) - 1) * without.var()))
    assert_allclose(found[["nonlinear_share_2_low", "nonlinear_share_2_high"]].tolist(), ends, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_pairs_get_no_credit_for_what_a_linear_probe_finds_at_the_chosen_positions(model):
    lm, fit = model
    texts = random_texts(300, 2)
    circuits = Circuits(lm, LAYER, tokens=["c", "d", "g"], fit=fit)
    table = circuits.correlation(texts, positions=lambda tokens: np.isin(tokens, [4, 5]))
    chosen = np.isin(tokens_of(lm, texts)[:, 1:], [4, 5])
    x, documents = at(lm, "mlp-in", texts)[chosen.ravel()], np.nonzero(chosen)[0]
    for feature, found in table.iterrows():
        true = at(lm, "mlp-out", texts)[chosen.ravel()] @ np.asarray(circuits._site.outputs.readout[feature])

        def left(inputs, true=true):
            folds = [documents % 4 == fold for fold in range(4)]
            return np.var(np.concatenate([true[f] - least_squares(inputs[~f], true[~f])(inputs[f]) for f in folds]))

        squares = ((x - x.mean(0)) @ circuits.pairs(feature).vectors.T) ** 2
        assert found["r_best_linear"] == pytest.approx(np.sqrt(1 - left(x) / true.var()), abs=3e-3)
        assert found["r_best_linear"] > found["r_linear"] + 0.01
        assert found["nonlinear_share_refined_2"] == pytest.approx(1 - left(np.c_[x, squares]) / left(x), abs=0.03)


@pytest.mark.slow
def test_a_neuron_adds_its_own_activation_to_its_output(model):
    lm, fit = model
    [readout] = np.asarray(Circuits(lm, LAYER, neurons=np.int64(3), fit=fit)._site.outputs.readout, np.float64)
    raised = lm.with_edit("mlp-hidden", LAYER, lambda hidden, _: hidden.at[..., 3].add(0.5))
    block = parts_of(lm).block(LAYER)
    change = block.after_mlp.gained(np.float32(at(raised, "mlp-raw", ANALYSED) - at(lm, "mlp-raw", ANALYSED)))
    assert_allclose(change @ readout, 0.5, atol=1e-4)


@pytest.mark.slow
def test_an_edit_of_a_view_removes_just_what_its_share_counts(model):
    lm, fit = model
    [direction] = random_rows(1, 12)
    circuits = Circuits(lm, LAYER, directions=direction, fit=fit)
    shares = circuits.correlation(ANALYSED).iloc[0]
    x, raw = at(lm, "mlp-in", ANALYSED), at(lm, "mlp-raw", ANALYSED)
    site = circuits._site
    linear = np.asarray(site.block.after_mlp.scale(raw))[:, 0] * (fit.linear(x) @ site.raw_readout[0])
    left, by_linear = (
        np.var(at(one, "mlp-out", ANALYSED) @ direction - linear) for one in (circuits.edited(0, view="refined"), lm)
    )
    assert 1 - left / by_linear == pytest.approx(shares["nonlinear_share_refined_2"], abs=3e-3)
    circuits.pairs(0).vectors[:] = 0  # a caller's arrays are its own
    assert pickle.loads(pickle.dumps(circuits)).pairs(0).vectors.any()
    with pytest.raises(InputError, match="Did you mean 'refined'"):
        circuits.edited(0, view="refine")


@pytest.mark.slow
def test_refining_finds_a_product_that_the_form_has_only_roughly():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((8000, 16)) * np.geomspace(0.3, 3, 16)).astype(np.float32)
    a, b, *others = rng.standard_normal((6, 16)) / np.geomspace(0.3, 3, 16) / 4
    missed = np.float32((x @ a) * (x @ b))
    rough = np.outer(a + 0.4 * others[0], b + 0.4 * others[1]) + 0.5 * np.outer(others[2], others[3])
    whitening = Whitening(x[:4000])
    found = views._vectors(rough + rough.T, np.eye(16, dtype=np.float32)[:2], whitening, missed[:4000])

    def share(vectors):
        squares = (x[4000:] @ vectors.T) ** 2
        return 1 - np.var(missed[4000:] - least_squares(squares, missed[4000:])(squares)) / np.var(missed[4000:])

    _, whitened, refined, random = (share(vectors) for vectors, _ in found)
    assert random < 0.1 < whitened < 0.9 and refined > 0.98
    vectors, duals = found[2]
    assert_allclose(vectors @ np.cov(x[:4000].T) @ vectors.T, np.eye(2), atol=1e-3)
    assert_allclose(vectors @ duals.T, np.eye(2), atol=1e-3)


@pytest.mark.slow
def test_the_planted_neuron_carries_its_product_in_every_view(tmp_path):
    lm, *_ = planted(tmp_path)
    circuits = Circuits(lm, 0, directions=np.eye(WIDTH)[FEATURE], fit=jaxbil.fit_quadratic(lm, 0, stories(200)))
    scores = circuits.correlation(stories(40, seed=1)).iloc[0]
    for view in ("weights", "whitened", "refined"):
        assert scores[f"nonlinear_share_{view}_2"] > 0.98
        neurons, shares = carriers(circuits._site)(0, circuits.pairs(0, view).duals)
        assert neurons[:, 0].tolist() == [0, 0]
        assert_allclose(shares, [[1, 0, 0, 0]] * 2, atol=1e-5)
    assert scores["nonlinear_share_random_2"] < 0.2
    with pytest.raises(InputError, match="chosen on a fit's text"):
        Circuits(lm, 0, neurons=0).pairs(0)


@pytest.mark.parametrize(
    ("r_linear", "low", "share", "high", "random", "expected"),
    [
        (0.995, 0.8, 0.9, 1.0, 0, verdict.LINEAR),
        (1.0, np.nan, np.nan, np.nan, np.nan, verdict.LINEAR),
        (0.8, 0.3, 0.4, 0.5, 0, verdict.MUCH),
        (0.8, 0.1, 0.2, 0.3, 0, verdict.SOME),
        (0.8, 0.01, 0.03, 0.05, 0, verdict.LITTLE),
        (0.8, 0.1, 0.2, 0.3, 0.15, verdict.LITTLE),
        (0.8, -0.1, 0.4, 0.9, 0, verdict.TOO_FEW),
        (0.8, 0.05, 0.4, 0.75, 0, verdict.TOO_FEW),
        (0.8, -1.2, -0.9, -0.6, 0, verdict.LITTLE),
        (np.nan, np.nan, np.nan, np.nan, np.nan, verdict.TOO_FEW),
    ],
)
def test_verdicts(r_linear, low, share, high, random, expected):
    scores = {"2_low": low, "2": share, "2_high": high, "random_2": random, "tokens": 500}
    shares = {f"nonlinear_share_{name}": one for name, one in scores.items()}
    row = pd.Series({"r_linear": 0.5, "r_best_linear": r_linear, **shares})
    assert verdict.verdict_on(row) == expected
    row["nonlinear_share_tokens"] = 24
    assert verdict.verdict_on(row) == verdict.TOO_FEW
    row["nonlinear_share_tokens"] = 5000  # without an r, these lie in too few documents
    assert verdict.verdict_on(row) == expected
    row["r_linear"] = r_linear
    assert verdict.verdict_on(row) == (verdict.CONSTANT if np.isnan(r_linear) else expected)
