"""The language claims on layers that are built by hand, so that each verdict is known beforehand."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest
from helpers import FIXTURES, random_form
from numpy.testing import assert_allclose
from planted import WIDTH, make_sae, planted, stories, unit

import jaxbil
from jaxbil.language.circuits import pipeline
from jaxbil.language.circuits.claims import judge
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.search import random_direction_scores, scores
from jaxbil.language.model.transformer import Transformer

pytestmark = pytest.mark.slow

HIDDEN = 96
PUBLISHED_TOKENS = 1_572_864
NEGATION_SAE = "tdooms/fw-medium-scope/7-mlp-out-x8-k30"
CORRELATION_SAE = "tdooms/fw-small-scope/8-mlp-out-x4-k30"
# Not the coordinate axes, which a shuffle of the coordinates would only reorder.
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((WIDTH, WIDTH)))[0]


def products():
    """Each output is the product of two axes of its own."""
    return AXES, np.roll(AXES, 1, 0), np.eye(WIDTH)


def random_weights():
    left, right, out = np.random.default_rng(1).standard_normal((3, HIDDEN, WIDTH)) / 5
    return left, right, out.T


def one_product():
    """Every direction of the output is the same product."""
    return AXES[:1], AXES[1:2], np.linspace(-1, 2, WIDTH)[:, None]


def spectrum_of(*values):
    """Each output has these eigenvalues, on axes of its own."""
    first = np.pad(values, (0, WIDTH - len(values)))
    return AXES, AXES, np.stack([np.roll(first, shift) for shift in range(WIDTH)])


def config_for(folder, left, right, out, offset=0.0):
    """The features are the MLP's outputs, and ten input features lie along each axis.

    `offset` moves every input along the first axis.
    """
    lm, sae_out, *_ = planted(folder / "tokenizer")
    rng = np.random.default_rng(2)
    unused = [(0, HIDDEN - len(left)), (0, 0)]
    changed = {
        "transformer.h.0.mlp.w.weight": np.vstack([np.pad(left, unused), np.pad(right, unused)]),
        "transformer.h.0.mlp.p.weight": np.pad(out.T, unused).T,
        "transformer.wte.weight": lm.weights()["transformer.wte.weight"] + offset * AXES[0],
    }
    if not offset:  # a linear map can fit anything on so few words, unless attention mixes them
        changed["transformer.h.0.attn.o.weight"] = 10 * lm.weights()["transformer.h.0.attn.o.weight"]
    weights = {**lm.weights(), **{name: np.float32(array) for name, array in changed.items()}}
    inputs = unit(AXES.repeat(10, 0) + 0.02 * rng.standard_normal((10 * WIDTH, WIDTH)))
    models = {
        "model": Transformer(lm.config, weights, lambda: lm.tokenizer),
        "sae_out": sae_out,
        "sae_in": make_sae(inputs, inputs, "mlp-in"),
    }
    for name, model in models.items():
        jaxbil.save_model(model, folder / name)
    (folder / "text.txt").write_text("\n".join(stories(200)))
    paths = {name: folder / name for name in models}
    return jaxbil.CircuitsConfig(**paths, dataset=folder / "text.txt", layer=0, ranks=2, leading=1, ablations=0)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @functools.cache
    def run(layer, offset=0.0):
        folder = tmp_path_factory.mktemp(layer.__name__)
        return jaxbil.run_experiment(config_for(folder, *layer(), offset), folder / "run")

    return run


def as_published(analysis, tokens=PUBLISHED_TOKENS):
    """L2, L3 and L4, as if the SAEs were the published ones and the text had that many tokens."""
    analyses = [dataclasses.replace(analysis, token_count=np.array(tokens))]
    _, gates, _, sparse, _ = judge(analyses, NEGATION_SAE)
    return [claim.record() for claim in (gates, judge(analyses, CORRELATION_SAE)[2], sparse)]


def verdicts(claims):
    return [claim["verdict"] for claim in claims]


def test_planted_products_meet_each_criterion_and_their_controls_do_not(run_of):
    gates, low_rank, sparse = claims = as_published(run_of(products).record(CircuitAnalysis))
    assert verdicts(claims) == ["reproduced"] * 3
    assert (gates["mean"], low_rank["mean"]) == (pytest.approx(1, abs=1e-4), 100)
    assert 0 < gates["control_mean"] < 0.5
    assert "24 random output directions" in gates["control"]
    assert low_rank["control_mean"] < 25
    assert sparse["mean"] > 4


def test_random_weights_fail_every_claim(run_of):
    claims = as_published(run_of(random_weights).record(CircuitAnalysis))
    assert verdicts(claims) == ["not reproduced"] * 3
    assert claims[2]["mean"] == pytest.approx(1, abs=0.3)


def test_what_any_direction_or_a_linear_map_has_too_is_inconclusive(run_of):
    # With one factor nearly constant, the product is nearly linear.
    gates, low_rank, _ = as_published(run_of(one_product, offset=30.0).record(CircuitAnalysis))
    assert verdicts([gates, low_rank]) == ["inconclusive"] * 2
    assert (gates["control_mean"], low_rank["control_mean"]) == (pytest.approx(1, abs=1e-4), 100)


@pytest.mark.parametrize(
    ("values", "score", "verdict"),
    [
        ((1, -0.8, 0.2), 1.6 / 1.68, "reproduced"),
        ((1, -0.9, 0.8, -0.8, 0.8, -0.8), 1.8 / 4.37, "not reproduced"),
        ((1, -0.1), 0.2 / 1.01, "not reproduced"),
        ((1, 0.9), 0, "not reproduced"),
    ],
    ids=["nearly a product", "opposed but diffuse", "opposed but nearly a square", "of one sign"],
)
def test_an_and_gate_needs_two_opposed_eigenvalues_that_dominate(values, score, verdict, run_of):
    form = jaxbil.Interaction(*spectrum_of(*values))
    analysis = run_of(products).record(CircuitAnalysis)
    features = analysis.features.assign(**scores(form, jaxbil.decompose(form, 2)))
    gates, *_ = as_published(dataclasses.replace(analysis, features=features))
    assert (gates["mean"], gates["verdict"]) == (pytest.approx(score, abs=1e-4), verdict)


def test_both_of_the_strongest_features_must_be_gates(run_of):
    analysis = run_of(products).record(CircuitAnalysis)
    features = analysis.features.assign(strength=-np.arange(WIDTH))
    features.loc[1, "product_score"] = 0
    assert verdicts(as_published(dataclasses.replace(analysis, features=features)))[0] == "not reproduced"


def test_the_control_finds_the_strongest_of_all_its_directions():
    mlp = random_form(0, WIDTH, HIDDEN, WIDTH)
    lengths = np.linspace(0.5, 1.5, 200)
    directions = unit(np.random.default_rng(0).standard_normal((200, WIDTH), np.float32)) * lengths[:, None]
    form = mlp.compose(after=directions)
    expected = scores(form, jaxbil.decompose(form, 2)).nlargest(2, "strength")
    found = random_direction_scores(mlp, lengths).nlargest(2, "strength")
    assert_allclose(found, expected[found.columns], atol=1e-4, rtol=1e-4)


def test_the_claims_that_read_text_need_as_much_as_was_published(run_of):
    run = run_of(products)
    analysis = run.record(CircuitAnalysis)
    assert f"{run.table['tokens'][0]:,} of the 1,572,864 tokens needed" in run.results["claims"][2]["differences"]
    claims = as_published(analysis, PUBLISHED_TOKENS - 1)
    assert verdicts(claims) == ["reproduced", "not comparable", "not comparable"]
    assert claims[1]["differences"] == claims[2]["differences"] == ("1,572,863 of the 1,572,864 tokens needed",)


def test_only_the_published_saes_can_reproduce_a_claim(run_of):
    analysis = dataclasses.replace(run_of(products).record(CircuitAnalysis), token_count=np.array(PUBLISHED_TOKENS))
    assert verdicts(claim.record() for claim in judge([analysis])[1:4]) == ["not comparable"] * 3


def test_a_claim_without_its_control_is_not_comparable():
    stored = jaxbil.load_runs(FIXTURES / "format-1" / "runs" / "circuits").record(CircuitAnalysis)
    gates, low_rank, _ = as_published(stored)
    assert verdicts([gates, low_rank]) == ["not comparable"] * 2
    assert "the amount of text was not recorded" in judge([stored], CORRELATION_SAE)[2].differences


def test_a_run_that_takes_other_features_reuses_its_control(run_of, tmp_path, monkeypatch):
    run = run_of(products)
    monkeypatch.setattr(pipeline, "random_direction_scores", lambda *_: pytest.fail("measured again"))
    config = jaxbil.CircuitsConfig(**{key: run.config[key] for key in jaxbil.CircuitsConfig.model_fields})
    again = jaxbil.run_experiment(config.replace(features=3), shutil.copytree(run.path, tmp_path / "run"))
    assert again.results["claims"] == run.results["claims"]
