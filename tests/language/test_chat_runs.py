"""Fits, scores and runs on chats and token ids, against float64 on the assistant's positions alone."""

import json
import shutil

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from quadratic_reference import (
    assert_is_the_reference_fit,
    decoder_mlp,
    evaluated,
    least_squares,
    outputs,
    random_texts,
    silu,
    unexplained,
    with_tokenizer,
)
from toy_transformer import WORDS

import jaxbil
from jaxbil.language.circuits import edits
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.passes import ForwardPass
from jaxbil.language.quadratic import errors
from jaxbil.language.saes.activations import Shards, Spool, fill
from jaxbil.language.text.documents import draw
from jaxbil.language.text.files import documents

# The letters o, p and q are the headers of the roles. Only the assistant writes a to h.
TEMPLATE = (
    "[BOS] {% for m in messages %}{{ {'system': 'o', 'user': 'p', 'assistant': 'q'}[m.role] }} {{ m.content }} [EOS] "
    "{% endfor %}{{ 'q ' if add_generation_prompt }}"
)
CONTEXT = 32
LAYER = 1
ASSISTANT_ONLY = "only the assistant's turns count"


def chats(count, seed):
    rng = np.random.default_rng(seed)

    def turn(role, letters):
        return {"role": role, "content": " ".join(rng.choice(list(letters), rng.integers(1, 7)))}

    def exchange():
        return [turn("user", "ijkl"), turn("assistant", "abcdefgh")]

    return [[{"role": "system", "content": "m n m"}, *exchange(), *exchange()] for _ in range(count)]


FITTED, NEW = chats(120, 0), chats(30, 1)


def padded(talks):
    """The tokens, a chat a row, with those that predict a token of the assistant's and those that have a next one."""
    tokens, is_assistants = np.zeros((2, len(talks), 2 * CONTEXT), np.int32)
    for row, talk in enumerate(talks):
        words = [("[BOS]", False)]
        for message in talk:
            words.append(({"system": "o", "user": "p", "assistant": "q"}[message["role"]], False))
            words += [(word, message["role"] == "assistant") for word in (*message["content"].split(), "[EOS]")]
        tokens[row, : len(words)], is_assistants[row, : len(words)] = zip(
            *((WORDS.index(word), flag) for word, flag in words), strict=True
        )
    counted = is_assistants[:, 1 : CONTEXT + 1] == 1
    return tokens[:, :CONTEXT], counted, counted & (np.arange(CONTEXT) < CONTEXT - 1)


def at(lm, point, talks):
    tokens, counted, _ = padded(talks)
    return np.asarray(lm.activations(tokens, point, LAYER), np.float64)[counted]


def predictions(lm, talks):
    """Every place's log-probabilities, and its loss."""
    tokens = padded(talks)[0]
    logs = scipy.special.log_softmax(np.asarray(lm(tokens), np.float64), -1)
    return logs, -np.take_along_axis(logs, np.roll(tokens, -1, 1)[..., None], -1)[..., 0]


def on_replies(lm, talks, point, change):
    counted = padded(talks)[1][..., None]
    return lm.with_edit(point, LAYER, lambda value, earlier: value + counted * (change(value, earlier) - value))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = with_tokenizer("llama", tmp_path_factory.mktemp("chats") / "lm")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def lm(folder):
    return jaxbil.load_transformer(folder)


@pytest.fixture(scope="module")
def fit(lm):
    return jaxbil.fit_quadratic(lm, LAYER, FITTED, tokens=10_000, context=CONTEXT, progress=False)


def test_a_fit_on_chats_is_the_fit_on_the_assistants_positions(lm, fit):
    assert_is_the_reference_fit(fit, decoder_mlp(lm, LAYER), silu, at(lm, "mlp-in", FITTED))


def test_the_errors_and_the_losses_are_those_on_the_assistants_tokens(lm, fit):
    _, counted, followed = padded(NEW)
    x = at(lm, "mlp-in", NEW)
    real, real_loss = predictions(lm, NEW)
    edited, loss = predictions(on_replies(lm, NEW, "mlp-raw", lambda _, earlier: fit.form(earlier["mlp-in"])), NEW)
    expected = {
        "tokens": counted.sum(),
        "unexplained": unexplained(evaluated(fit.form, x), outputs(decoder_mlp(lm, LAYER), silu, x)),
        "kl": np.sum(np.exp(real) * (real - edited), -1)[counted].mean(),
    }
    found = fit.error([*NEW, *FITTED[:9]])
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)

    rows = draw(documents(NEW), lm.tokenizer, CONTEXT, 10_000).rows()
    losses = errors.Comparison(ForwardPass(lm), {LAYER: fit._approximation}, rows).replaced_losses()
    assert_allclose(losses.loc[0, ["loss", "real_loss"]], [loss[followed].mean(), real_loss[followed].mean()], 1e-5)


def test_an_sae_is_given_the_assistants_positions(lm, tmp_path):
    sample = draw(documents(NEW), lm.tokenizer, CONTEXT, 10_000)
    spool = Spool(tmp_path, Shards(1, sample.tokens), lm.config.d_model)
    fill(spool, lm, LAYER, sample.rows(), progress=False)
    assert_allclose(np.sort(spool.shard(0)[:, 1], 0), np.sort(at(lm, "mlp-out", NEW), 0), atol=1e-4)


@pytest.mark.slow
def test_scores_and_ablations_are_those_on_the_assistants_tokens(lm, fit):
    direction = np.random.default_rng(0).standard_normal(12)
    circuits = jaxbil.Circuits(lm, LAYER, directions=direction, fit=fit)
    fitted_x, x = at(lm, "mlp-in", FITTED), at(lm, "mlp-in", NEW)
    true = at(lm, "mlp-out", NEW) @ direction
    linear = least_squares(fitted_x, at(lm, "mlp-out", FITTED))(x) @ direction
    scores = circuits.correlation(NEW).iloc[0]
    assert scores["count"] == len(x)
    assert scores["r_linear"] == pytest.approx(np.corrcoef(true, linear)[0, 1], abs=1e-3)

    _, counted, followed = padded(NEW)
    active = np.zeros_like(counted)
    active[counted] = true > np.quantile(true, 0.9)
    [edit] = edits.scaling_pairs(circuits._site, 0, 2, 0.0)
    table = circuits.ablate(0, NEW, controls=0)
    for row, model in enumerate([lm, on_replies(lm, NEW, edit.point, edit.change)]):
        loss = predictions(model, NEW)[1]
        expected = [active.sum(), loss[followed & active].mean(), loss[followed & ~active].mean()]
        assert_allclose(table.loc[row, ["active_tokens", "loss_active", "loss_elsewhere"]].tolist(), expected, 1e-4)


def test_a_text_and_its_token_ids_give_the_same_fit(lm):
    texts = random_texts(150)
    one, other = (
        jaxbil.fit_quadratic(lm, LAYER, text, tokens=700, context=CONTEXT, progress=False)
        for text in (texts, lm.tokenizer(texts)["input_ids"])
    )
    assert one.tokens < 750
    for name, array in vars(one.form).items():
        assert_array_equal(getattr(other.form, name), array)


def saved(talks, path):
    path.write_text("\n".join(json.dumps({"messages": talk}) for talk in talks))
    return path


@pytest.mark.slow
def test_runs_on_chats_say_so_and_a_stored_fit_remembers_which_tokens_count(folder, lm, fit, tmp_path):
    config = jaxbil.QuadraticConfig(
        model=folder, dataset=saved([*FITTED, NEW[0][:2]], tmp_path / "fitted.jsonl"), layers=LAYER, context=CONTEXT
    )
    fits = jaxbil.run_experiment(config, tmp_path / "fits")
    tokens = fits.results["data"]["tokens"]
    assert tokens["fit"] + tokens["held_out"] <= fit.tokens
    assert jaxbil.load_quadratic(fits, LAYER)._text.rows.counted.sum() < 12 * 64 + CONTEXT
    assert "which leaves out at least 1 chat." in (fits.path / "report.html").read_text()

    text = saved(NEW, tmp_path / "new.jsonl")
    config = jaxbil.CircuitsConfig(model=folder, dataset=text, layer=LAYER, tokens="c", fit=fits.path, ranks=2)
    circuits = jaxbil.run_experiment(config, tmp_path / "circuits")
    assert circuits.table["tokens"][0] == padded(NEW)[1].sum()
    config = jaxbil.AttributionConfig(model=folder, templates="{a|b} c", answer="d", text=text)
    attribution = jaxbil.run_experiment(config, tmp_path / "attribution")

    marked = [circuits.record(CircuitAnalysis).extremes.passages["word"], attribution.tables["passages"]["token"]]
    for words in marked:
        assert len(words) and set(words.str.strip()) <= set("qabcdefgh")
    for run in (fits, circuits, attribution):
        assert ASSISTANT_ONLY in (run.path / "report.html").read_text().replace("&#39;", "'")


@pytest.mark.slow
@pytest.mark.parametrize("study", ["quadratic", "circuits"])
def test_another_chat_template_makes_another_run(folder, tmp_path, study):
    model = shutil.copytree(folder, tmp_path / "lm")
    keys = {"model": model, "dataset": saved(FITTED, tmp_path / "chats.jsonl"), "context": CONTEXT}
    config = jaxbil.QuadraticConfig(**keys, layers=LAYER)
    if study == "circuits":
        (tmp_path / "plain.txt").write_text("\n".join(random_texts(150)))
        keys |= {"train_text": tmp_path / "plain.txt", "ranks": 2, "ablations": 0, "explore": False}
        config = jaxbil.CircuitsConfig(**keys, layer=LAYER, tokens="c")
    jaxbil.run_experiment(config, tmp_path / "run")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("[BOS]", "[BOS] m"))
    with pytest.raises(jaxbil.StorageError, match="chat_template_fingerprint"):
        jaxbil.run_experiment(config, tmp_path / "run")
