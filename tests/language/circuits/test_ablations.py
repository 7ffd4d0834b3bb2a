import logging
import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from planted import FEATURE, WIDTH, planted, stories
from scipy import special, stats

from jaxbil import Circuits
from jaxbil.language.circuits import ablation, edits
from jaxbil.language.circuits.pages.ablations import ablation_section, effect_paragraphs
from jaxbil.language.intervals import mean_by_document
from jaxbil.language.model.transformer import Transformer
from jaxbil.storage import records

TEXTS = stories()
PROMOTED = "c"
SUPPRESSED = "d"


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The planted feature's coordinate reaches only two logits: it raises one token and lowers another."""
    lm, sae, *_ = planted(tmp_path_factory.mktemp("tokenizer"))
    weights = {name: np.array(array) for name, array in lm.weights().items()}
    tokens = lm.tokenizer.convert_tokens_to_ids([PROMOTED, SUPPRESSED])
    head = weights["lm_head.weight"] / WIDTH
    head[:, FEATURE] = 0
    head[tokens, FEATURE] = [1, -1]
    return Transformer(lm.config, {**weights, "lm_head.weight": head}, lm._tokenizer), sae


@pytest.fixture(scope="module")
def circuits(parts):
    return Circuits(parts[0], 0, parts[1])


@pytest.fixture(scope="module")
def table(circuits):
    return circuits.ablate(FEATURE, TEXTS, controls=2, next_tokens=True)


def by_token(lm, sae):
    """In float64, for each token but BOS: its document, the feature, the loss, and all log-probabilities."""
    rows = [lm.tokenizer(text)["input_ids"][:12] for text in TEXTS]
    tokens = np.array([row + [0] * (12 - len(row)) for row in rows])
    lengths = np.array([[len(row)] for row in rows])
    counted = (np.arange(12) > 0) & (np.arange(12) < lengths)
    logs = special.log_softmax(np.asarray(lm(tokens), np.float64), -1)
    loss = -np.take_along_axis(logs, np.roll(tokens, -1, 1)[..., None], -1)[..., 0]
    loss[np.arange(12) == lengths - 1] = np.nan
    feature = np.asarray(sae.encode(lm.activations(tokens, "mlp-out", 0)), np.float64)[..., FEATURE]
    return np.nonzero(counted)[0], feature[counted], loss[counted], logs[counted]


def jackknife(values, documents):
    without = [values[documents != one].mean() for one in set(documents)]
    error = np.sqrt((len(without) - 1) * np.var(without))
    return [values.mean(), *stats.t.interval(0.95, len(without) - 1, values.mean(), error)]


def section_of(table):
    ablations, next_tokens = ablation.without_next_tokens(table) if "largest_move" in table else (table, None)
    tables = {"ablations": ablations.assign(feature=FEATURE), "next_tokens": next_tokens}
    return ablation_section(types.SimpleNamespace(**tables, has_directions=False, name=str))


def effect_sentence(table):
    analysis = types.SimpleNamespace(ablations=table.assign(feature=0), templates=None, name=str)
    analysis.positions_of = lambda _: "all"
    [paragraph] = effect_paragraphs(analysis, 0)
    return paragraph


def test_changes_intervals_and_moves_match_float64(parts, circuits, table):
    documents, feature, loss, logs = by_token(*parts)
    _, edited_feature, edited_loss, edited_logs = by_token(circuits.edited(FEATURE), parts[1])
    on = feature > 0
    edited = table.iloc[1]
    assert (edited.active_tokens, edited.active_documents, edited.documents) == (on.sum(), len(set(documents[on])), 60)
    for measure, changes, where in [
        ("activation", edited_feature - feature, on),
        ("loss_active", edited_loss - loss, on & ~np.isnan(loss)),
        ("loss_elsewhere", edited_loss - loss, ~on & ~np.isnan(loss)),
    ]:
        found = edited[ablation.change_columns(measure)].astype(float)
        assert_allclose(found, jackknife(changes[where], documents[where]), atol=1e-5)

    before, after = (np.exp(some[on]).mean(0) for some in (logs, edited_logs))
    order = np.argsort(after - before)
    for place, token in {"fell_1": order[0], "rose_1": order[-1], "rose_2": order[-2]}.items():
        assert edited[f"{place}_token"].strip() == parts[0].tokenizer.convert_ids_to_tokens(int(token))
        assert_allclose([edited[f"{place}_before"], edited[f"{place}_after"]], [before[token], after[token]], atol=1e-6)
    assert edited.largest_move == pytest.approx(np.abs(after - before).max(), abs=1e-6)


def test_the_planted_tokens_move_most_and_the_controls_report_on_them(table):
    assert table["fell_1_token"].str.strip().tolist() == ["", *[PROMOTED] * 3]
    assert table["rose_1_token"].str.strip().tolist() == ["", *[SUPPRESSED] * 3]
    assert table["largest_move"][1] > 2 * table["largest_move"][2:].max() > 0
    assert table["activation_change_high"][1] < table["activation_change_low"][2:].min()


def test_the_plain_table_can_be_averaged_by_edit(circuits, table):
    means = circuits.ablate(FEATURE, TEXTS, controls=2).groupby("edit").mean()
    assert means["activation"]["random"] == pytest.approx(table["activation"][2:].mean())


def test_an_interval_covers_the_mean_when_a_document_moves_as_one():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        documents = np.repeat(np.arange(12), rng.integers(1, 40, 12))
        _, low, high = mean_by_document(rng.normal(size=12)[documents] + rng.normal(size=len(documents)), documents)
        covered.append(low < 0 < high)
    assert 0.92 < np.mean(covered) < 0.98


def test_documents_are_taken_until_they_are_enough_or_cost_too_much(parts, circuits, monkeypatch):
    documents, feature, *_ = by_token(*parts)
    counts = np.bincount(documents, feature > 0)
    counts = counts[counts > 0]

    def chosen(tokens, fewest_documents, most_tokens):
        monkeypatch.setattr(ablation, "ENOUGH_TOKENS", tokens)
        monkeypatch.setattr(ablation, "ENOUGH_DOCUMENTS", fewest_documents)
        site = circuits._site
        text = ablation._packed(
            site, FEATURE, ablation._enough(site, FEATURE, ablation._documents(site, FEATURE, TEXTS), most_tokens)
        )
        return np.bincount(text.rows.documents[text.active]).tolist()

    assert chosen(counts[:9].sum(), 3, 10_000) == counts[:9].tolist()
    assert chosen(1, 12, 10_000) == counts[:12].tolist()
    assert chosen(10_000, 3, 10_000) == counts.tolist()
    assert chosen(10_000, 3, 1) == counts[:5].tolist()  # an interval needs five, however long they are


def test_too_few_documents_give_no_interval_and_say_so(circuits, caplog):
    with caplog.at_level(logging.WARNING):
        few = circuits.ablate(FEATURE, TEXTS[:4], controls=0, next_tokens=True)
    assert few["activation_change"][1] < 0
    assert few.filter(regex="_low|_high").isna().all(axis=None)
    assert "an interval for its ablation needs 5" in caplog.text
    text, changes, _ = section_of(few).parts
    assert "too few for an interval" in text.text
    assert set(changes.rows["95% interval"]) == {"too few documents"}


def test_a_feature_that_is_never_active_moves_nothing(parts, circuits):
    documents, feature, *_ = by_token(*parts)
    quiet = TEXTS[np.bincount(documents, feature > 0).argmin()]
    silent = ablation.effects(
        circuits._site, FEATURE, [quiet], edits.scaling_pairs(circuits._site, FEATURE, 2, 0.0, 1), 0.0, most_tokens=100
    )
    assert not silent["active_tokens"].any()
    assert silent[["activation_change", "largest_move", "rose_1_before"]].isna().all(axis=None)
    assert section_of(silent).parts[-1].panels[(0,)][0].text.startswith("The edit moves no next token")


def test_the_section_shows_a_stored_table_and_one_of_means_alone(table):
    stored = records.tables_in(records.to_arrays(table, "ablations"))["ablations"]
    pd.testing.assert_frame_equal(stored, table)
    edited = table.iloc[1]
    _, changes, chooser = section_of(stored).parts
    interval = f"{edited.activation_change_low:+.3f} to {edited.activation_change_high:+.3f}"
    assert changes.rows["95% interval"][0] == interval
    tokens = chooser.panels[(0,)][0].rows.set_index("Next token")
    assert tokens["After"][f"“{edited.fell_1_token}”"] == f"{edited.fell_1_after:.2%}"

    fitted = pd.concat([table, table[1:].assign(edit=[ablation.WHOLE_FIT, *["whole fit, random"] * 2])])
    old_columns = ["edit", "active_tokens", "activation", "loss_active", "loss_elsewhere"]
    [means] = section_of(table[old_columns]).parts
    assert means.rows["Mean activation"][0] == f"{table['activation'][0]:.3f}"
    assert f"by {edited.loss_active_change:+.3f} (random controls: " in effect_sentence(fitted[old_columns])
    assert f"(95% interval: {edited.loss_active_change_low:+.3f} to " in effect_sentence(fitted)
    verdicts = {ablation.EIGENPAIRS: "has a clear effect", ablation.WHOLE_FIT: "has no clear effect", "": "cannot tell"}
    for edit, verdict in verdicts.items():
        sure = fitted.assign(loss_active=(fitted["edit"] == edit) * 5.0, loss_active_change_low=1.0)
        assert verdict in effect_sentence(sure)
