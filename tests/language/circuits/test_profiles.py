"""Every feature's profile, against dense float64 sums over the same tokens."""

import types

import numpy as np
import pytest
import scipy.linalg
from families import altered
from helpers import reference_matrices
from numpy.testing import assert_allclose, assert_array_equal
from planted import FEATURE, GROUPS, WIDTH, make_sae, planted, stories
from toy_transformer import write_tokenizer

import jaxbil
from jaxbil.language.circuits import columns, extremes, sample
from jaxbil.language.circuits import held_out as scores
from jaxbil.language.circuits.dictionaries import Active
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.pages.explorer import labels
from jaxbil.language.circuits.prediction import Eigenpairs, refit
from jaxbil.language.circuits.profiles import QUANTILES, Profiler, activity, input_logits, output_logits
from jaxbil.language.circuits.sample import Firings, Sampler
from jaxbil.language.circuits.site import Observation
from jaxbil.language.circuits.tally import BEFORE, NO_TOKEN

pytestmark = pytest.mark.slow

TEXTS = [" ".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefghijklmnopq"), (80, 11))]


def sampled(site, texts=TEXTS, size=400):
    sampler = Sampler(site)
    for batch in site.batches(texts, size=size):
        sampler.add(Observation(site, batch))
    return sampler.result()


def eigenpairs_of(site, k):
    spectrum = jaxbil.decompose(site.form, k)
    linear_terms = refit(spectrum, (1, 2), site.mlp.inputs) if isinstance(site.mlp, FittedForm) else None
    return Eigenpairs(spectrum, (1, 2), np.arange(site.form.n_outputs), linear_terms)


def profiled(circuits, features):
    """The profiles, and every token of the text but each first one, in float64."""
    site = circuits._site
    profiler = Profiler(site, sampled(site), eigenpairs_of(site, 4))
    tokens = np.array(site.lm.tokenizer(TEXTS)["input_ids"])[:, : site.mlp.context]

    def at(point):
        values = np.asarray(site.lm.activations(tokens, point, 0), np.float64)[:, 1:]
        return values.reshape(-1, values.shape[-1])

    held_out = (np.arange(len(TEXTS)) % 2 == 1).repeat(tokens.shape[1] - 1)
    text = types.SimpleNamespace(at=at, x=at("mlp-in"), held_out=held_out, tokens=tokens[:, 1:].ravel())
    return profiler.outputs(features), text, profiler


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def circuits(parts):
    return jaxbil.Circuits(parts[0], 0, *parts[1:3])


@pytest.fixture(scope="module")
def exact(circuits):
    return profiled(circuits, range(WIDTH))


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = altered("gpt2", tmp_path_factory.mktemp("gpt2"))
    write_tokenizer(folder)
    lm = jaxbil.load_transformer(folder)
    rows = np.random.default_rng(2).standard_normal((68, 12)) / 3
    sae_out = make_sae(rows[:8], rows[:8], "mlp-out", bias=0.1)
    sae_in = make_sae(rows[8:], rows[8:], "resid-mid", bias=0.1)
    fit = jaxbil.fit_quadratic(lm, 0, stories(seed=1), context=16)
    return jaxbil.Circuits(lm, 0, sae_out, sae_in, fit=fit), sae_out, sae_in


def r(a, b):
    return np.corrcoef(a, b)[0, 1]


def shrunk(x, own, everywhere):
    """The mean and the second moment of the `own` tokens, with 20 tokens' worth of `everywhere`."""
    weights = own + 20 * everywhere / everywhere.sum()
    return np.average(x, 0, weights), x.T * weights @ x / weights.sum()


def pairs_in(matrix, metric):
    root = scipy.linalg.sqrtm(metric + 1e-6 * metric.diagonal().mean() * np.eye(len(metric))).real
    values, rotation = np.linalg.eigh(root @ matrix @ root)
    order = np.argsort(-np.abs(values))
    return values[order], np.linalg.solve(root, rotation[:, order]).T


def ridge_regression(x, y):
    return scores.Ridge(x, y).regression(y)


def reference_ridge(x, y):
    z, y = x - x.mean(0), y - y.mean()
    solvers = [np.linalg.solve(z.T @ z + s * np.sum(z**2, 0).mean() * np.eye(len(z.T)), z.T) for s in scores.RIDGES]
    n = len(np.unique(x.round(4), axis=0))
    return min(solvers, key=lambda one: np.sum((y - z @ one @ y) ** 2) / (n - 1 - np.trace(z @ one)) ** 2) @ y


@pytest.mark.parametrize("tokens", [30, 400])
def test_the_regression_chooses_its_ridge_with_fewer_tokens_than_inputs_or_more(tokens):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, 60)) * np.logspace(0, -1, 60) + 1
    y = x[:, :5].sum(1) + rng.standard_normal(tokens)
    slope, constant = ridge_regression(x, y)
    assert_allclose(slope, reference_ridge(x, y), atol=1e-8)
    assert np.mean(x @ slope + constant) == pytest.approx(y.mean())
    assert not ridge_regression(np.ones_like(x), y)[0].any()


@pytest.mark.parametrize("rounding", [0, 1e-6])
def test_a_repeated_token_does_not_make_the_regression_interpolate(rounding):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((90, 100)) * np.logspace(0, -1, 100)
    y = x[:, :5].sum(1) + rng.standard_normal(90)
    alone = ridge_regression(x, y)[0]
    repeated = ridge_regression(np.vstack([x, x[0] * (1 + rounding)]), np.append(y, y[0] + rounding))[0]
    assert np.linalg.norm(repeated - alone) < 0.1 * np.linalg.norm(alone)


@pytest.mark.parametrize("feature", [0, 13])
def test_moments_come_from_some_documents_and_r_from_the_others(circuits, parts, exact, feature):
    profile, text, _ = exact
    x, matrix = text.x, reference_matrices(circuits.form)[feature]
    true = np.asarray(parts[1].encode(text.at("mlp-out")))[:, feature]
    choosing, scoring = (true > 0) & ~text.held_out, (true > 0) & text.held_out
    mean, second = shrunk(x, choosing, ~text.held_out)

    def at_rank(pairs, rank):
        return (x @ pairs[1][:rank].T) ** 2 @ pairs[0][:rank]

    with_one = np.c_[x, np.ones(len(x))]
    linear = np.linalg.lstsq(with_one[~text.held_out], np.sum(x @ matrix * x, 1)[~text.held_out])[0]
    predictions = {
        **{columns.own_metric_column(rank): at_rank(pairs_in(matrix, second), rank) for rank in columns.OWN_RANKS},
        columns.HELD_OUT_R_WEIGHTS: at_rank(pairs_in(matrix, np.eye(WIDTH)), 2),
        columns.HELD_OUT_R_TANGENT: x @ matrix @ mean,
        columns.HELD_OUT_R_LINEAR: with_one @ linear,
        columns.HELD_OUT_R_REGRESSION: x @ reference_ridge(x[choosing], true[choosing]),
    }
    expected = {name: r(true[scoring], predicted[scoring]) for name, predicted in predictions.items()}
    assert dict(zip(columns.HELD_OUT_COLUMNS, profile.r[feature], strict=True)) == pytest.approx(expected, abs=2e-3)
    assert profile.halves[feature].tolist() == [choosing.sum(), scoring.sum()]
    assert_allclose(profile.own.values[feature], pairs_in(matrix, second)[0][:16], rtol=1e-3, atol=1e-5)


def test_with_a_fit_the_own_pairs_add_to_the_tangent(ordinary):
    circuits, sae_out, _ = ordinary
    profile, text, _ = profiled(circuits, [3])
    x, matrix = text.x, reference_matrices(circuits.form)[3]
    true = np.asarray(sae_out.encode(text.at("mlp-out")))[:, 3]
    scoring = (true > 0) & text.held_out
    mean, second = shrunk(x, (true > 0) & ~text.held_out, ~text.held_out)
    values, vectors = pairs_in(matrix, second - np.outer(mean, mean))
    tangent = x @ (2 * matrix @ mean + np.asarray(circuits.form.linear[3]))
    rank_2 = tangent + ((x - mean) @ vectors[:2].T) ** 2 @ values[:2]

    found = dict(zip(columns.HELD_OUT_COLUMNS, profile.r[0], strict=True))
    assert found[columns.own_metric_column(2)] == pytest.approx(r(true[scoring], rank_2[scoring]), abs=2e-3)
    assert found[columns.HELD_OUT_R_TANGENT] == pytest.approx(r(true[scoring], tangent[scoring]), abs=2e-3)
    on_the_same_documents = circuits.correlation(TEXTS[1::2], features=3).iloc[0]
    assert found[columns.HELD_OUT_R_WEIGHTS] == pytest.approx(on_the_same_documents["r_rank_2"], abs=2e-3)
    assert found[columns.HELD_OUT_R_LINEAR] == pytest.approx(on_the_same_documents["r_linear"], abs=2e-3)


def test_nonlinear_shares_match_a_plain_regression_on_the_inputs_and_the_squares(ordinary):
    circuits, sae_out, _ = ordinary
    feature = int(circuits.correlation(TEXTS)["count"].argmax())
    profile, text, _ = profiled(circuits, [feature])
    x, matrix = text.x, reference_matrices(circuits.form)[feature]
    true = np.asarray(sae_out.encode(text.at("mlp-out")), np.float64)[:, feature]
    choosing, scoring = (true > 0) & ~text.held_out, (true > 0) & text.held_out
    mean, second = shrunk(x, choosing, ~text.held_out)
    tangent = x @ (2 * matrix @ mean + np.asarray(circuits.form.linear[feature]))
    z = x - x[choosing].mean(0)
    missed = true - tangent - (true - tangent)[choosing].mean()

    # The ridge that suits the linear term alone also serves beside the squares.
    slope = reference_ridge(x[choosing], missed[choosing])
    gram = z[choosing].T @ z[choosing]
    ridge = np.median((z[choosing].T @ missed[choosing] - gram @ slope) / slope)
    solver = np.linalg.solve(gram + ridge * np.eye(12), z[choosing].T)
    linear = [z @ slope + tangent, tangent, z @ reference_ridge(x[choosing], true[choosing])]
    linear.append(circuits._site.mlp.linear_output(np.asarray(circuits._site.raw_readout[feature]), x))
    left = min(np.var((true - one)[scoring]) for one in linear)
    for place, metric in enumerate([np.eye(12), second - np.outer(mean, mean)]):
        squares = (z @ pairs_in(matrix, metric)[1][:2].T) ** 2
        squares -= squares[choosing].mean(0)
        terms = squares - z @ solver @ squares[choosing]
        products = squares[choosing].T @ terms[choosing]
        products += np.diag(products.diagonal()) * 10 / choosing.sum()
        weights = np.linalg.solve(products, terms[choosing].T @ missed[choosing])
        expected = 1 - np.var((missed - z @ slope - terms @ weights)[scoring]) / left
        assert profile.shares[0, place, 1] == pytest.approx(expected, abs=5e-3)
    assert np.isnan(profile.shares[0, 0, 3])  # only four eigenvectors of the weights were kept


def test_two_pairs_explain_the_planted_product_and_random_ones_do_not(exact):
    weights, own, random = exact[0].shares[FEATURE, :, 1]
    assert min(weights, own) > 0.9 and random < 0.2


def test_each_common_token_of_a_feature_has_the_passage_where_it_is_strongest():
    windows = np.zeros((6, BEFORE + 1), np.int32)
    windows[:, BEFORE] = [7, 8, 7, 9, 7, 8]
    pairs = Active(np.zeros(5, int), np.array([0, 1, 2, 4, 5]), np.float32([1, 5, 3, 2, 4]))
    found = activity(pairs, pairs.token, windows)
    assert found.fires_on.tokens[:3].tolist() == [7, 8, NO_TOKEN]
    assert found.fires_on_passages[:3].tolist() == [2, 1, sample.NOTHING]


def test_inputs_are_ranked_by_activation_times_activation_times_interaction(ordinary):
    circuits, sae_out, sae_in = ordinary
    profile, text, profiler = profiled(circuits, [3])
    drivers = type(profile.drivers)(*(field[0] for field in profile.drivers))
    true = np.asarray(sae_out.encode(text.at("mlp-out")))[:, 3]
    choosing, scoring = (true > 0) & ~text.held_out, (true > 0) & text.held_out

    # The SAE reads the residual stream, so its features pass through the LayerNorm at each token's true scale.
    gain, bias = (np.asarray(circuits._site.lm.weights()[f"transformer.h.0.ln_2.{p}"]) for p in ("weight", "bias"))
    source = text.at("resid-mid")
    scale = 1 / np.sqrt(source.var(1, keepdims=True) + 0.05)
    sizes = np.asarray(sae_in.encode(source)) * scale
    decoder = np.asarray(sae_in.weights()["decoder"], np.float64)
    decoder = (decoder - decoder.mean(1, keepdims=True)) * gain  # the decoder's bias is level, so the norm removes it
    matrix = reference_matrices(circuits.form)[3]
    alone = sizes * (decoder @ (2 * matrix @ bias + np.asarray(circuits.form.linear[3])))
    pairs = sizes[:, :, None] * sizes[:, None] * (decoder @ matrix @ decoder.T)
    by_input = alone + pairs.sum(2)

    assert set(drivers.inputs) == set(np.argsort(-np.abs(by_input[choosing].sum(0)))[:15])
    assert_allclose(drivers.input_terms, by_input[scoring].mean(0)[drivers.inputs], atol=1e-4)
    assert (np.diff(np.abs(drivers.input_terms)) <= 0).all()

    def table(tokens):
        """The last column holds the terms of features alone."""
        mean = pairs[tokens].mean(0)
        return np.c_[np.triu(mean) + np.triu(mean, 1), alone[tokens].mean(0)]

    listed = (drivers.first, drivers.second)
    assert_allclose(np.sort(np.abs(table(choosing)[listed])), np.sort(np.abs(table(choosing)).ravel())[-30:])
    assert_allclose(drivers.pair_terms, table(scoring)[listed], atol=1e-4)
    rise = true[scoring].mean() - float(circuits.form(bias)[3])
    assert drivers.rise == pytest.approx(rise, abs=1e-4)
    assert profiler._drivers.covered_by(3, drivers.inputs) == pytest.approx(drivers.input_terms.sum() / rise, rel=1e-3)


def test_the_planted_product_is_shown_as_its_two_directions(parts, exact):
    profile, text, _ = exact
    view = type(profile.weights)(*(field[FEATURE] for field in profile.weights))
    assert sorted(view.product) == [0, 1]
    factors = view.inputs[4:].reshape(2, -1), view.cosines[4:].reshape(2, -1)
    nearest = [set(inputs[np.abs(cosines) > 0.9]) for inputs, cosines in zip(*factors, strict=True)]
    assert sorted([one <= set(group) and len(one) == 3 for group in GROUPS] for one in nearest) == [
        [False, True],
        [True, False],
    ]

    # The feature is √2 (a·x)(b·x), so each factor is one of the two, times the root of √2.
    for factor, inputs in zip((4, 5), nearest, strict=True):
        along = 2**0.25 * text.x @ parts[3][inputs <= set(GROUPS[1])]
        farthest = view.positions[factor, :, 0]
        assert sorted(np.abs(farthest)) == pytest.approx(sorted([along.max(), -along.min()]), rel=1e-3)
        assert farthest[0] > 0 > farthest[1]
        means = np.bincount(text.tokens, along - along.mean()) / (np.bincount(text.tokens) + 2)
        assert set(view.tokens[factor, :, 0]) == {means.argmax(), means.argmin()}


def test_a_histogram_quantiles_and_a_label_describe_the_usual_firings():
    tokens = np.repeat([1, 2, 3], [5, 70, 25])  # the strongest five are on a rare token
    windows = np.zeros((100, 20), int)
    windows[:, BEFORE] = tokens
    windows[:, BEFORE - 1] = np.arange(100) + 10
    pairs = Active(np.zeros(100, int), np.arange(100), np.arange(100, 0, -1, dtype=np.float32))
    found = activity(pairs, pairs.token, windows)

    assert found.span.tolist() == [0, 100]
    assert_array_equal(found.histogram, np.histogram(pairs.value, 24, (0, 100))[0])
    assert found.values[:, 0].tolist() == [100 * quantile + 1 for quantile in QUANTILES]
    assert_array_equal(pairs.value[found.passages], found.values)

    def label(windows):
        one = activity(pairs, pairs.token, windows)
        stacked = one._replace(**{key: [[part] for part in getattr(one, key)] for key in ("fires_on", "fires_after")})
        return labels(stacked, {1: " puddle", 2: " the", 3: "\n"} | dict.fromkeys(range(10, 110), "x"))

    assert label(windows) == ["“the” 70%, “↵” 25%"]
    assert label(windows[:, np.r_[: BEFORE - 1, BEFORE, BEFORE - 1]]) == ["tokens after “the” 70%, “↵” 25%"]


def test_logits_are_those_of_the_real_head(ordinary):
    circuits, sae_out, sae_in = ordinary
    site = circuits._site
    weights = {name: np.asarray(array, np.float64) for name, array in site.lm.weights().items()}
    unembedding = weights["transformer.wte.weight"] * weights["transformer.ln_f.weight"]
    for found, sae in ((output_logits(site), sae_out), (input_logits(site), sae_in)):
        rows = np.asarray(sae.weights()["decoder"], np.float64)
        logits = (rows - rows.mean(1, keepdims=True)) @ (unembedding - unembedding.mean(0)).T
        assert_array_equal(found.tokens[:, 0], np.argsort(-logits)[:, :10])
        assert_allclose(found.values[:, 1], np.sort(logits)[:, :10], atol=1e-5)


def test_a_full_sample_stays_bounded_and_uniform_for_every_feature(circuits, monkeypatch):
    site = circuits._site
    texts = stories(400)
    whole = sampled(site, texts).tokens
    monkeypatch.setattr(sample, "_MOST_TOKENS", 600)
    thinned = sampled(site, texts)
    assert len(whole) > 2500
    assert len(thinned.tokens) <= 600
    assert_array_equal(thinned.input_counts, np.bincount(whole.inputs.feature, minlength=48))
    assert_array_equal(np.sort(thinned.tokens.key[thinned.background]), np.sort(whole.key)[:150])

    for side in ("outputs", "inputs"):
        pairs, all_pairs = getattr(thinned.tokens, side), getattr(whole, side)
        limits = getattr(thinned.limits, side)
        firings = Firings(thinned, pairs, limits)
        for feature in range(len(limits)):
            kept = thinned.tokens.key[pairs.token[firings[feature]]]
            keys = np.sort(whole.key[all_pairs.token[all_pairs.feature == feature]])
            assert len(kept) >= min(16, len(keys))
            assert_array_equal(kept, keys[: len(kept)])


def test_a_sample_that_is_saved_and_continued_after_every_batch_is_as_small(circuits, monkeypatch):
    site = circuits._site
    monkeypatch.setattr(sample, "_MOST_TOKENS", 600)
    saved = None
    for batch in site.batches(stories(400), size=100):
        sampler = Sampler(site)
        if saved is not None:
            sampler.resume(saved)
        sampler.add(Observation(site, batch))
        saved = sampler.state
        assert len(saved.tokens) <= 750
    assert_array_equal(saved.thinned().tokens.key, sampled(site, stories(400), size=100).tokens.key)


def test_a_rare_or_dead_feature_is_described_without_a_score(parts):
    encoder = np.vstack([np.zeros(WIDTH), np.eye(WIDTH)[:3]])
    site = jaxbil.Circuits(parts[0], 0, make_sae(encoder, encoder, "mlp-out", k=2), parts[2])._site
    one_document = sampled(site, TEXTS[:1])
    profile = Profiler(site, one_document, eigenpairs_of(site, 2)).outputs(range(4))
    assert np.isnan(profile.r).all()
    assert not profile.drivers.is_held_out.any()
    assert profile.activity.histogram.sum(1).tolist() == np.bincount(one_document.tokens.outputs.feature).tolist()
    assert (profile.drivers.inputs[:, 0] >= 0).tolist() == [False, True, True, True]


@pytest.mark.parametrize("text", [None, TEXTS])
def test_a_prompt_splits_into_eigenpairs_and_into_input_pairs(circuits, parts, text):
    lm, sae_out, sae_in, _ = parts
    explained = circuits.explain(2, "a b c d", pairs=3, text=text)
    table = explained.tokens
    tokens = np.array([lm.tokenizer("a b c d")["input_ids"]])
    x, y = (np.asarray(lm.activations(tokens, point, 0), np.float64)[0, 1:5] for point in ("mlp-in", "mlp-out"))
    matrix = reference_matrices(circuits.form)[2]
    spectrum = jaxbil.decompose(circuits.form.select(2), 3) if text is None else circuits.own_spectrum(2, text, 3)

    assert table["token"].str.strip().tolist() == list("abcd")
    assert_allclose(table["activation"], sae_out.encode(y)[:, 2], atol=1e-4)
    assert_allclose(table.filter(regex="^pair_"), spectrum.terms(x)[:, 0], atol=1e-4)
    assert_allclose(table.filter(regex="^pair_|other|affine").sum(axis=1), y[:, 2], atol=1e-4)
    assert_allclose(table[["resting", "input_pairs", "sae_error"]].sum(axis=1), y[:, 2], atol=1e-4)
    assert explained.is_in_own_metric == (text is not None)

    latents = np.asarray(sae_in.encode(x), np.float64)
    decoder = np.asarray(sae_in.weights()["decoder"], np.float64)
    position, first, second = explained.inputs[["position", "first", "second"]].to_numpy().T
    expected = (
        latents[position - 1, first] * latents[position - 1, second] * (decoder @ matrix @ decoder.T)[first, second]
    )
    assert_allclose(explained.inputs["term"], expected * (1 + (first != second)), atol=1e-4)
    rebuilt = latents @ decoder
    assert_allclose(table["input_pairs"], np.sum(rebuilt @ matrix * rebuilt, 1), atol=1e-4)


def test_an_own_spectrum_predicts_from_the_raw_input(ordinary):
    circuits, sae_out, _ = ordinary
    _, text, _ = profiled(circuits, [3])
    active = np.asarray(sae_out.encode(text.at("mlp-out")))[:, 3] > 0
    mean, second = shrunk(text.x, active, np.ones(len(active)))
    matrix = reference_matrices(circuits.form)[3]
    values, vectors = pairs_in(matrix, second - np.outer(mean, mean))
    z = text.x - mean
    left_out = np.sum(z @ matrix * z, 1) - (z @ vectors[:2].T) ** 2 @ values[:2]
    assert_allclose(circuits.own_spectrum(3, TEXTS, 2)(text.x)[:, 0], circuits.form(text.x)[:, 3] - left_out, atol=2e-3)

    table = circuits.explain(3, "a b c").tokens
    assert table["fit_error"].abs().max() > 1e-3
    assert circuits.explain(3, "a b c", pairs=12).tokens["other_pairs"].abs().max() < 1e-4


@pytest.mark.parametrize("normalize", [None, "constant_norm", "layer_norm"])
@pytest.mark.parametrize("point", ["mlp-in", "mlp-normed", "resid-mid"])
def test_an_exact_input_sae_leaves_no_error_even_with_many_active_features(parts, ordinary, point, normalize):
    fitted, sae_out, _ = ordinary
    for lm, outputs, fit in ((parts[0], parts[1], None), (fitted._site.lm, sae_out, fitted._site.mlp.fit)):
        frame = np.linalg.qr(np.random.default_rng(0).standard_normal((100, lm.config.d_model)))[0]
        rows = np.vstack([frame, -frame])
        exact = make_sae(rows, rows, point, "relu", k=None, normalize=normalize)
        explained = jaxbil.Circuits(lm, 0, outputs, exact, fit=fit).explain(3, "a b c")
        assert explained.tokens["input_pairs"].abs().max() > 0.1
        assert explained.tokens["sae_error"].abs().max() < 1e-3
        assert explained.inputs.groupby("position")["first"].nunique().max() == 64


@pytest.mark.parametrize(
    ("prompt", "message"), [("", "no token to explain"), ("a " * 12, "has 13 tokens"), (["a"], "one prompt")]
)
def test_a_prompt_that_cannot_be_explained_is_refused(circuits, prompt, message):
    with pytest.raises(jaxbil.InputError, match=message):
        circuits.explain(0, prompt)


def test_a_feature_that_is_never_active_has_no_metric(parts):
    dead = make_sae(np.zeros((4, WIDTH)), np.eye(WIDTH)[:4], "mlp-out")
    with pytest.raises(jaxbil.InputError, match="never active on this text"):
        jaxbil.Circuits(parts[0], 0, dead).own_spectrum(1, TEXTS)


@pytest.mark.parametrize(("columns", "count"), [(1, 1), (7, 7), (10, 3), (500, 8)])
def test_the_highest_scores_are_those_of_a_full_sort_also_among_ties(columns, count):
    tied = np.random.default_rng(columns).integers(-9, 9, (20, columns)).astype(float)
    rising = np.arange(columns, dtype=float)
    rows = np.vstack([tied, rising, -rising, 0 * rising])
    assert_array_equal(extremes._highest(rows, count), np.argsort(-rows, axis=1, kind="stable")[:, :count])


@pytest.mark.parametrize("occurrences, high", [(1, [7, 8]), (5, [8, NO_TOKEN])])
def test_a_word_that_is_too_rare_is_not_listed(occurrences, high):
    tokens = np.repeat([7, 8, 9], [4, 5, 11])
    values = np.repeat([9.0, 3.0, -5.0], [4, 5, 11])[:, None]
    most = extremes.Most(words=2, passages=1, candidates=1, occurrences=occurrences)
    windows = np.tile(tokens[:, None], BEFORE + 1)
    ends = extremes.extremes(values.T, np.arange(20), extremes.WordMeans.of(tokens, values), windows, most)
    assert ends.tokens[0].tolist() == [high, [9, NO_TOKEN]]
