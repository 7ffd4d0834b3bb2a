import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import reference_matrices
from numpy.testing import assert_allclose
from planted import FEATURE, GROUPS, WIDTH, make_sae, planted, stories

import jaxbil
from jaxbil import Circuits, InputError, NotQuadraticError
from jaxbil.language.circuits import site
from jaxbil.language.circuits.moments import Moments
from jaxbil.language.circuits.statistics import threshold_table
from jaxbil.language.model.transformer import Transformer

TEXTS = stories()


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def circuits(parts):
    return Circuits(parts[0], 0, *parts[1:3])


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(site, "BATCH_TOKENS", 200)


def activations(lm, point):
    """Float64 rows for every token but BOS. Attention is causal, so padding on the right changes nothing."""
    rows = [lm.tokenizer(text)["input_ids"][:12] for text in TEXTS]
    values = np.asarray(lm.activations([row + [0] * (12 - len(row)) for row in rows], point, 0), np.float64)
    return np.concatenate([own[1 : len(row)] for own, row in zip(values, rows, strict=True)])


def test_the_planted_circuit_is_ranked_first_with_its_two_clusters(circuits, parts):
    table = circuits.search().set_index("feature")
    assert_allclose(jaxbil.frobenius_norm(circuits.form), 1, rtol=1e-5)
    assert table["strength"].idxmax() == table["product_score"].idxmax() == FEATURE
    assert_allclose(
        table.loc[FEATURE, ["product_score", "and_score", "top2_share"]].astype(float), [1, 0.5, 1], atol=1e-4
    )
    assert circuits.products(*parts[3])["feature"][0] == FEATURE

    circuit = circuits.circuit(FEATURE, inputs=8, directions={"a": 3 * parts[3][0]})
    assert sorted(sorted(rows["input"]) for _, rows in circuit.inputs.groupby("cluster")) == list(GROUPS)
    assert_allclose(circuit.directions[["v1", "v2"]].abs(), 0.5**0.5, atol=1e-4)
    samples = circuits.circuit(FEATURE, text=TEXTS).samples
    assert_allclose(samples["predicted"], samples["true"], atol=1e-4)
    decoder = np.asarray(parts[2].weights()["decoder"], np.float64)
    whole = decoder @ reference_matrices(circuits.form)[FEATURE] @ decoder.T
    assert_allclose(circuit.matrix, whole[np.ix_(*[circuit.inputs["input"]] * 2)], atol=1e-5)
    squares = np.sort(whole[np.triu_indices(48, 1)] ** 2)
    assert circuit.share == pytest.approx(squares[-100:].sum() / squares.sum(), rel=1e-4)
    assert circuit.share > circuit.chance_share


@pytest.mark.parametrize("kind", [{}, {"activation": "jumprelu", "threshold": 0.7, "bias": 0.1}])
def test_correlations_match_float64(tmp_path, kind):
    lm, *_ = planted(tmp_path, bias=bool(kind))
    encoder = np.random.default_rng(1).standard_normal((30, WIDTH)) / 4
    sae = make_sae(encoder, encoder, "mlp-out", **kind)
    circuits = Circuits(lm, 0, sae)
    table = circuits.correlation(TEXTS, ranks=[5, 99])
    x, latents = activations(lm, "mlp-in"), np.asarray(sae.encode(activations(lm, "mlp-out")))
    assert table["count"].tolist() == (latents > 0).sum(0).tolist()
    linear = np.zeros((30, WIDTH)) if circuits.form.linear is None else np.asarray(circuits.form.linear)
    for feature in np.flatnonzero(table["count"] >= 5):
        values, vectors = np.linalg.eigh(reference_matrices(circuits.form)[feature])
        on = latents[:, feature] > 0
        sums = (
            np.cumsum((values * (x[on] @ vectors) ** 2)[:, np.argsort(-np.abs(values))], 1)
            + (x[on] @ linear[feature])[:, None]
        )
        expected = [np.corrcoef(sums[:, rank - 1], latents[on, feature])[0, 1] for rank in (1, 2, 5, WIDTH)]
        assert_allclose(table.filter(like="r_rank").loc[feature], expected, atol=1e-3)
    assert table["r_rank_24"].count() > 20
    assert table["r_rank_24"].min() > 0.9999
    assert circuits.faithfulness(TEXTS)["eigenpair_error"] < 1e-5
    assert_allclose(circuits.correlation(TEXTS, features=[9, 4])["r_rank_2"], table["r_rank_2"][[4, 9]], atol=1e-4)


def test_moments_survive_a_huge_mean_and_mask_what_has_no_r():
    rng = np.random.default_rng(0)
    moments = Moments.empty(3, 1)
    true = 1e5 + rng.standard_normal(400)
    predicted = true + rng.standard_normal(400)
    for rows in np.array_split(np.arange(400), 7):
        moments.add(np.zeros(len(rows), int), true[rows], predicted[rows, None])
    moments.add(np.repeat([1, 2], [4, 9]), np.r_[1:5, [3.0] * 9], np.arange(13.0)[:, None])
    assert_allclose(moments.correlations()[:, 0], [np.corrcoef(true, predicted)[0, 1], np.nan, np.nan], atol=1e-9)


def test_the_threshold_table():
    r = np.r_[np.linspace(0, 1, 401), np.nan]
    table = threshold_table(pd.DataFrame({"r_rank_2": r})).set_index("statistic")
    assert table.loc["above 0.75", "value"] == 100 / 401
    assert table.loc["mean", ["low", "high"]].tolist() == pytest.approx([0.5 - 0.0283, 0.5 + 0.0283], abs=0.004)


@pytest.mark.parametrize("point", ["mlp-in", "resid-mid"])
def test_nothing_is_lost_through_a_perfect_input_sae(parts, point):
    both = np.vstack([np.eye(WIDTH), -np.eye(WIDTH)])
    checks = Circuits(parts[0], 0, parts[1], make_sae(both, both, point, "relu")).faithfulness(TEXTS)
    assert_allclose(
        [checks[key] for key in ("unexplained_in", "lost_through_input", "r_through_input")], [0, 0, 1], atol=1e-5
    )
    y = activations(parts[0], "mlp-out")
    assert checks["unexplained_out"] == pytest.approx(
        np.sum((np.asarray(parts[1](y)) - y) ** 2) / np.sum((y - y.mean(0)) ** 2), rel=1e-4
    )


def test_the_faithfulness_check_can_fail(circuits, monkeypatch):
    assert circuits.faithfulness(TEXTS)["lost_through_input"] > 0.1
    form = circuits.form
    monkeypatch.setattr(circuits._site, "form", jaxbil.Interaction(form.left, form.right, 1.01 * form.out))
    assert circuits.faithfulness(TEXTS)["eigenpair_error"] == pytest.approx(0.01, rel=0.2)


def test_bfloat16s_rounding_is_not_taken_for_a_fault_of_the_eigenpairs(parts, monkeypatch):
    lm, sae = parts[:2]
    rounding = Circuits(Transformer(lm.config, lm.weights(), lambda: lm.tokenizer, in_bfloat16=True), 0, sae)
    assert rounding.faithfulness(TEXTS)["eigenpair_error"] < 1e-5
    form = rounding.form
    monkeypatch.setattr(rounding._site, "form", jaxbil.Interaction(form.left, form.right, 1.002 * form.out))
    assert rounding.faithfulness(TEXTS)["eigenpair_error"] == pytest.approx(0.002, rel=0.2)


@pytest.mark.parametrize("scale", [0, 2.5])
def test_an_edit_scales_the_feature_alone(circuits, parts, scale, tmp_path):
    jaxbil.save_model(circuits.edited(FEATURE, scale=scale), tmp_path / "edited")
    expected = activations(parts[0], "mlp-out") * np.where(np.arange(WIDTH) == FEATURE, scale, 1)
    assert_allclose(activations(jaxbil.load_transformer(tmp_path / "edited"), "mlp-out"), expected, atol=1e-4)


def test_removing_the_product_silences_the_feature(circuits, parts):
    assert_allclose(activations(circuits.without_product(*parts[3]), "mlp-out")[:, FEATURE], 0, atol=1e-5)


def test_ablation_against_random_directions(circuits, parts):
    table = circuits.ablate(FEATURE, TEXTS, controls=2)
    assert table["edit"].tolist() == ["none", "eigenpairs", "random", "random"]
    assert table["activation"][1] < 1e-4 < 0.5 * table["activation"][0] < table["activation"][2:].min()
    rows = [parts[0].tokenizer(TEXTS[0])["input_ids"][:12]]
    logits = np.asarray(parts[0](rows), np.float64)[0, 1:-1]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), rows[0][2:]]
    on = np.asarray(parts[1].encode(parts[0].activations(rows, "mlp-out", 0)))[0, 1:-1, FEATURE] > 0
    assert circuits.ablate(FEATURE, TEXTS[:1], controls=0)["loss_elsewhere"][0] == pytest.approx(
        losses[~on].mean(), rel=1e-4
    )


def test_prompts_are_read_at_their_last_word(circuits, parts):
    lm, sae = parts[:2]
    first, second = (np.asarray(sae.encode(lm.activations(row, "mlp-out", 0)))[-1] for row in ([1, 3, 4], [1, 4]))
    assert_allclose(circuits.contrast("a b", ["b"]).sort_values("feature")["difference"], first - second, atol=1e-5)
    assert_allclose(circuits.unembedding("a", "b"), -np.diff(lm.weights()["lm_head.weight"][3:5], axis=0)[0])
    for word in ("a b", "zebra"):
        with pytest.raises(InputError, match="not one token"):
            circuits.unembedding(word)


@pytest.mark.parametrize(
    ("side", "change", "error", "message"),
    [
        (1, {"layer": 3}, InputError, "trained on mlp-out at layer 3"),
        (1, {"point": "resid-post"}, InputError, "trained on resid-post"),
        (2, {"point": "mlp-out"}, InputError, "mlp-in or resid-mid"),
        (2, {"transcoder": True}, InputError, "transcoder"),
        (1, {"bilinear": True}, NotQuadraticError, "not affine"),
    ],
)
def test_saes_that_do_not_belong_are_refused(parts, side, change, error, message):
    saes = {1: parts[1], 2: parts[2]}
    saes[side] = type(parts[1])(dataclasses.replace(saes[side].config, **change), saes[side].weights())
    with pytest.raises(error, match=message):
        Circuits(parts[0], 0, saes[1], saes[2])


def test_input_features_that_never_fire_are_left_out(parts):
    decoder = np.asarray(parts[2].weights()["decoder"])
    encoder = decoder * ~np.isin(np.arange(48), GROUPS[0])[:, None]
    circuits = Circuits(parts[0], 0, parts[1], make_sae(encoder, decoder, "mlp-in"))
    assert set(GROUPS[0]) <= set(circuits.circuit(FEATURE).inputs["input"])
    assert set(GROUPS[0]).isdisjoint(circuits.circuit(FEATURE, text=TEXTS).inputs["input"])
    with pytest.raises(InputError, match="text is empty"):
        circuits.correlation([" "])


def test_an_sae_of_unknown_place_is_taken_only_where_it_can_mean_one_point(parts, caplog):
    unplaced = make_sae(np.eye(WIDTH), np.eye(WIDTH), None, layer=None)
    Circuits(parts[0], 0, unplaced, unplaced, point_in="mlp-in")
    assert "do not say where it was trained" in caplog.text
    with pytest.raises(InputError, match="do not say which of .* pass point_in"):
        Circuits(parts[0], 0, parts[1], unplaced)
    unplaced.config = dataclasses.replace(unplaced.config, transcoder=True)
    with pytest.raises(InputError, match="do not say which of .* to its config"):
        Circuits(parts[0], 0, unplaced)


def test_an_sae_with_the_centring_folded_in_is_refused_behind_an_rms_norm(parts):
    plain, folded = (make_sae(np.eye(WIDTH) - mean, np.eye(WIDTH), "mlp-out") for mean in (0, 1 / WIDTH))
    plain.config = folded.config = dataclasses.replace(plain.config, centred=True)
    Circuits(parts[0], 0, plain)
    with pytest.raises(InputError, match="center_writing_weights"):
        Circuits(parts[0], 0, folded)


@pytest.mark.parametrize("feature", ["3", 3.5, [3]])
def test_a_feature_that_is_no_whole_number_is_refused_as_such(circuits, feature):
    with pytest.raises(InputError, match="A feature is a whole number"):
        circuits.circuit(feature)


def test_text_that_can_be_read_only_once_counts_whole(circuits):
    class Once:
        def __init__(self):
            self.texts = iter(stories())

        def __iter__(self):
            return self.texts

    assert circuits.correlation(Once()).equals(circuits.correlation(stories()))
