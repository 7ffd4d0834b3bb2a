"""Which positions count, how much text is read, and what a pass remembers for the next."""

import logging
import shutil

import numpy as np
import pytest
from families import altered
from numpy.testing import assert_allclose
from ordinary import at, fitted_model, random_rows, random_texts, tokens_of
from planted import make_sae, saved_config
from scipy import special
from toy_transformer import write_tokenizer

import jaxbil
from jaxbil import Circuits, InputError
from jaxbil.language.circuits import estimate, stages
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.model.stream import Stream
from jaxbil.language.passes import ForwardPass
from jaxbil.language.text.tokens import pack

pytestmark = pytest.mark.slow

LAYER = 1
FITTED, ANALYSED = random_texts(48, 0), random_texts(60, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lm")


@pytest.fixture(scope="module")
def model(folder):
    return fitted_model("gemma2", folder, FITTED, LAYER)


def r_of_the_fit(circuits, feature, chosen):
    site = circuits._site
    raw = at(site.lm, "mlp-raw", ANALYSED, LAYER)
    true = at(site.lm, "mlp-out", ANALYSED, LAYER) @ np.asarray(site.outputs.readout[feature])
    predicted = (
        site.block.after_mlp.scale(raw)[:, 0] * circuits.form(at(site.lm, "mlp-in", ANALYSED, LAYER))[:, feature]
    )
    return np.corrcoef(true[chosen], predicted[chosen])[0, 1]


def test_a_token_counts_where_it_is_likeliest_and_a_direction_everywhere(model):
    lm, fit = model
    circuits = Circuits(lm, LAYER, tokens=["c", "c - d"], directions=random_rows(1, 12), fit=fit)
    table = circuits.correlation(ANALYSED)
    logits = np.asarray(lm(tokens_of(lm, ANALYSED)), np.float64)[:, 1:].reshape(-1, 20)
    c, d = special.softmax(logits, 1)[:, lm.tokenizer.convert_tokens_to_ids(["c", "d"])].T
    likely = [one >= np.quantile(one, 0.9) for one in (c, c + d)]
    assert table["count"].tolist() == [90, 90, 900]
    for feature, chosen in enumerate([*likely, slice(None)]):
        assert table["r_fit"][feature] == pytest.approx(r_of_the_fit(circuits, feature, chosen), abs=1e-3)

    unedited = circuits.ablate(0, ANALYSED, controls=0).iloc[0]
    assert unedited["active_tokens"] == 90
    assert unedited["log_probability"] == pytest.approx(np.log(c[likely[0]]).mean(), abs=1e-4)
    assert circuits.correlation(ANALYSED, positions="all")["count"].tolist() == [900] * 3


def test_the_last_token_and_masks(model):
    lm, fit = model
    circuits = Circuits(lm, LAYER, directions=random_rows(1, 12), fit=fit)
    tokens = tokens_of(lm, ANALYSED)
    last = np.broadcast_to(np.arange(16) == 14, tokens.shape)  # before the end token that the tokenizer adds
    early = tokens < 8
    for positions, mask in (
        ("last", last),
        (last, last),
        (lambda row: row < 8, early),
        (early.astype(int).tolist(), early),
    ):
        chosen = mask[:, 1:].ravel()
        found = circuits.correlation(ANALYSED, positions=positions).iloc[0]
        assert found["count"] == chosen.sum()
        assert found["r_fit"] == pytest.approx(r_of_the_fit(circuits, 0, chosen), abs=1e-3)
    unedited = circuits.ablate(0, ANALYSED, controls=0, positions=last).iloc[0]
    output = at(lm, "mlp-out", ANALYSED, LAYER) @ random_rows(1, 12)[0]
    assert unedited["activation"] == pytest.approx(output[last[:, 1:].ravel()].mean(), abs=1e-4)

    refusals = {"59 masks for 60": last[1:], "True or False for each": last[:, 1:], "Did you mean 'last'": "lats"}
    for message, positions in {**refusals, "it has int": lambda row: np.flatnonzero(row)}.items():
        with pytest.raises(InputError, match=message):
            circuits.correlation(ANALYSED, positions=positions)


def test_a_mask_follows_its_row_of_ids_through_padding_on_either_side(model):
    lm, fit = model
    circuits = Circuits(lm, LAYER, directions=random_rows(1, 12), fit=fit)
    rows = tokens_of(lm, [text[:15] for text in ANALYSED])
    expected = circuits.correlation(rows, positions=rows == 5)
    assert expected["count"][0] == np.sum(rows == 5)
    for sides in ((3, 0), (0, 3)):
        padded = np.pad(rows, ((0, 0), sides), constant_values=lm.tokenizer.eos_token_id)
        assert_allclose(
            circuits.correlation(padded, positions=padded == 5)[["count", "r_fit"]],
            expected[["count", "r_fit"]],
            atol=1e-5,
        )


def test_prompts_that_end_alike_each_give_a_passage_and_three_outputs_are_named(model, folder, tmp_path):
    (tmp_path / "fit.txt").write_text("\n".join(FITTED))
    (tmp_path / "prompts.txt").write_text("\n".join(f"{text[:9]} a b c d" for text in ANALYSED))
    files = {"model": folder, "dataset": tmp_path / "prompts.txt", "train_text": tmp_path / "fit.txt"}
    config = jaxbil.CircuitsConfig(**files, layer=LAYER, neurons=[1, 2, 3], positions="last", ranks=2, ablations=1)
    run = jaxbil.run_experiment(config, tmp_path / "run")
    passages = run.record(CircuitAnalysis).extremes.passages
    assert set(passages["word"]) == {" d"}
    assert set(passages.groupby(["feature", "view", "signal", "end"]).size()) == {5}
    assert "Too few positions to judge: neuron 1.1, neuron 1.2, neuron 1.3." in (run.path / "report.html").read_text()


def test_a_run_of_an_sae_on_last_tokens_says_so_and_judges_no_claim(tmp_path):
    run = jaxbil.run_experiment(
        saved_config(tmp_path).replace(positions="last", ablations=0, leading=1), tmp_path / "run"
    )
    assert "Only the last token of each document counts" in (run.path / "report.html").read_text()
    assert run.tables["features"]["count"].max() <= run.results["data"]["documents"]
    assert not run.results["claims"]


def test_an_saes_feature_counts_where_it_is_active_and_chosen(model):
    lm, fit = model
    sae = make_sae(random_rows(8, 12), random_rows(8, 12), "mlp-out", layer=LAYER)
    circuits = Circuits(lm, LAYER, sae, fit=fit)
    on = np.asarray(sae.encode(at(lm, "mlp-out", ANALYSED, LAYER))).reshape(60, 15, 8)[:, 13] > 0
    assert circuits.correlation(ANALYSED, positions="last")["count"].tolist() == on.sum(0).tolist()
    feature = on.sum(0).argmax()
    assert circuits.ablate(feature, ANALYSED, controls=0, positions="last")["active_tokens"][0] == on.sum(0).max()


def test_reading_stops_when_the_interval_is_narrow_and_favours_no_part(model, folder, tmp_path, monkeypatch, caplog):
    halves = [[text.replace(old, new) for text in random_texts(300, 2)] for old, new in ("ab", "ba")]
    (tmp_path / "text.txt").write_text("\n".join(halves[0] + halves[1]))
    settings = {"layer": LAYER, "neurons": 3, "ranks": 2, "ablations": 0, "explore": False, "precision": 0.1}
    config = jaxbil.CircuitsConfig(model=folder, dataset=tmp_path / "text.txt", **settings)
    monkeypatch.setattr(estimate, "_FIRST_GUESS", 1)
    monkeypatch.setattr(estimate, "_speed", lambda: 1e6)
    with caplog.at_level(logging.INFO):
        run = jaxbil.run_experiment(config, tmp_path / "run")
    assert caplog.messages[0].startswith("This should take about")
    scores, read = run.tables["features"].iloc[0], run.results["steps"]
    assert 1000 <= scores["count"] == 15 * read < 15 * 300
    assert scores["nonlinear_share_2_high"] - scores["nonlinear_share_2_low"] <= 0.2
    assert f"in {read} of its {run.results['data']['documents']} held-out" in (run.path / "report.html").read_text()
    passages = run.record(CircuitAnalysis).extremes.passages["before"]
    assert min(passages.str.contains(letter).mean() for letter in "ab") > 0.1

    closer = jaxbil.run_experiment(config.replace(precision=0.01), shutil.copytree(run.path, tmp_path / "closer"))
    assert closer.results["steps"] > read
    assert (
        scores["nonlinear_share_2_low"]
        < closer.tables["features"]["nonlinear_share_2"][0]
        < scores["nonlinear_share_2_high"]
    )

    save = stages._save

    def save_and_stop(due, done):
        save(due, done)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stages, "_save", save_and_stop)
        jaxbil.run_experiment(config, tmp_path / "stopped")
    resumed = jaxbil.run_experiment(config, tmp_path / "stopped")
    assert (resumed.results["resumed_from_step"], resumed.results["steps"]) == (32, read)
    assert resumed.tables["features"]["nonlinear_share_2"][0] == pytest.approx(scores["nonlinear_share_2"], abs=1e-4)


@pytest.mark.parametrize("case", ["gpt2", "nanogpt-relu-softmax"])  # whose later layers read the first one's values
def test_a_pass_skips_the_layers_below_for_documents_that_it_remembers(case, tmp_path, monkeypatch):
    write_tokenizer(altered(case, tmp_path))
    lm = jaxbil.load_transformer(tmp_path)
    documents = [row[:length] for row, length in zip(tokens_of(lm, ANALYSED), (9, 7, 5, 11), strict=False)]
    first, repacked = pack(documents, 16), pack(documents[:0:-1], 16)
    expected = np.asarray(ForwardPass(lm).embed(repacked).final())
    embedded = []
    embed = Stream.embed
    monkeypatch.setattr(Stream, "embed", lambda *arguments: embedded.append(1) or embed(*arguments))

    forward = ForwardPass(lm, keep=1)
    forward.entering(first, 1)
    found = np.asarray(forward.entering(repacked, 1).final())
    assert_allclose(found[repacked.documents >= 0], expected[repacked.documents >= 0], atol=1e-5)
    assert len(embedded) == 1

    monkeypatch.setattr(forward, "_most_bytes", 1000)
    forward.entering(pack([documents[0][::-1]], 16), 1)
    assert 0 < forward._bytes <= 1000
    forward.entering(first, 1)
    assert len(embedded) == 3
