"""`jaxbil circuits` on a model whose MLPs are not bilinear."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from families import altered
from helpers import contents, open_alone, table_rows
from numpy.testing import assert_allclose
from quadratic_reference import hash_of
from toy_transformer import write_tokenizer

import jaxbil
from jaxbil.cli import main
from jaxbil.language.circuits.eigenpairs import stored_spectrum
from jaxbil.language.circuits.outputs import load_directions
from jaxbil.language.circuits.pages.verdict import verdict_on
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.quadratic import regression
from jaxbil.report.page import percent

pytestmark = pytest.mark.slow

HOSTILE = "=</script><b>"
WORDS = [*"abcdefghijklmnop", HOSTILE]
TEXTS = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (160, 14))]
DIRECTION = np.random.default_rng(1).standard_normal(12).astype(np.float32)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    write_tokenizer(altered("gpt2", folder / "lm"))
    tokenizer = folder / "lm" / "tokenizer.json"
    spelt = tokenizer.read_text().replace('"q"', json.dumps(HOSTILE))
    tokenizer.write_text(spelt.replace('"Whitespace"', '"WhitespaceSplit"'))
    (folder / "text.txt").write_text("\n".join(TEXTS))
    np.savez(folder / "directions.npz", **{"=probe": DIRECTION})
    return jaxbil.CircuitsConfig(model=folder / "lm", layer=0, dataset=folder / "text.txt", ranks=4, ablations=0)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("tokens")
    outputs = ["--tokens", "c", "--directions", config.dataset.replace("text.txt", "directions.npz")]
    flags = [
        "--layer",
        "0",
        "--text",
        config.dataset,
        "--ranks",
        "4",
        "--ablations",
        "2",
        "--precision",
        "0",
        "--out",
        str(out),
    ]
    assert main(["circuits", config.model, *outputs, *flags]) == 0
    return jaxbil.load_runs(out)


def held_out(run):
    seen = jaxbil.load_quadratic(run, 0)._text.hashes
    return [text for text in TEXTS if hash_of(text.replace(HOSTILE, "q")) not in seen]


def test_the_analysis_is_on_documents_that_the_fit_has_not_seen(config, run):
    lm = jaxbil.load_transformer(config.model)
    fit = jaxbil.load_quadratic(run, 0, lm)
    texts = held_out(run)
    assert len(texts) == run.results["data"]["documents"] == 108
    assert run.table.loc[0, ["tokens", "fit_tokens"]].tolist() == [108 * 15, 52 * 15]  # 64 tokens for each input

    circuits = jaxbil.Circuits(lm, 0, tokens="c", directions=DIRECTION, fit=fit)
    expected = circuits.correlation(texts, ranks=4)
    features = pd.read_csv(run.path / "features.csv")
    assert_allclose(features.loc[1, expected.columns].astype(float), expected.loc[1], atol=1e-3)
    alike = expected.filter(regex="count|^r_(rank|linear|fit)")  # in another order, the documents form other folds
    assert_allclose(features[alike.columns], alike, atol=1e-3)
    assert features["label"].tolist() == ["“ c”", "'=probe"]
    assert_allclose(stored_spectrum(run).values, jaxbil.decompose(circuits.form, 4).values, rtol=1e-3)
    assert run.table["fit_unexplained"][0] == pytest.approx(fit.error(texts)["unexplained"], rel=1e-3)
    assert not run.results["claims"]


def test_the_ends_are_those_of_the_real_mlp(config, run):
    lm = jaxbil.load_transformer(config.model)
    tokens = np.array(lm.tokenizer(held_out(run))["input_ids"])
    values = np.asarray(lm.activations(tokens, "mlp-out", 0), np.float64)[:, 1:] @ DIRECTION
    values = pd.Series((values - values.mean()).ravel(), lm.tokenizer.convert_ids_to_tokens(tokens[:, 1:].ravel()))
    means = values.groupby(level=0).mean()

    ends = run.record(CircuitAnalysis).extremes
    assert not ends.passages.duplicated(["feature", "view", "signal", "end", "before", "word"]).any()
    for end, farthest in {"high": pd.Series.nlargest, "low": pd.Series.nsmallest}.items():
        wanted = f"feature == 1 and signal == 0 and end == '{end}'"
        for table, column, expected in ((ends.tokens, "mean", means), (ends.passages, "value", values)):
            first = table.query(wanted).iloc[0]
            [(word, value)] = farthest(expected, 1).items()
            assert (first["word"].strip(), first[column]) == (word, pytest.approx(value, abs=1e-3))


def test_other_tokens_and_other_runs_reuse_the_fit(config, run, tmp_path, monkeypatch):
    monkeypatch.setattr(regression, "solve", lambda *_: pytest.fail("fitted again"))
    others = config.replace(tokens=["d", "c"], precision=0)
    same_folder = jaxbil.run_experiment(others, shutil.copytree(run.path, tmp_path / "same"))
    new_folder = jaxbil.run_experiment(others.replace(fit=run.path), tmp_path / "new")
    for features in (same_folder.tables["features"], new_folder.tables["features"]):
        assert features["label"].tolist() == ["“ d”", "“ c”"]
        assert features["r_fit"][1] == pytest.approx(run.tables["features"]["r_fit"][0], abs=1e-5)


def test_other_outputs_keep_the_earlier_page_and_table(config, run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(regression, "solve", lambda *_: pytest.fail("fitted again"))
    monkeypatch.chdir(tmp_path)
    out = shutil.copytree(run.path, tmp_path / "runs" / "circuits")
    command = ["circuits", config.model, "--layer", "0", "--text", config.dataset, "--ranks", "4", "--ablations", "0"]
    assert main([*command, "--tokens", "d"]) == 0
    assert "kept in runs/circuits/earlier-1" in capsys.readouterr().err
    for _ in range(2):
        assert main([*command, "--directions", config.dataset.replace("text.txt", "directions.npz")]) == 0

    labels = [pd.read_csv(path)["label"].tolist() for path in sorted(out.rglob("features.csv"))]
    assert labels == [["“ c”", "'=probe"], ["“ d”"], ["'=probe"]]
    assert (out / "earlier-1" / "report.html").read_bytes() == (run.path / "report.html").read_bytes()
    assert main(["report", str(out / "earlier-1")]) == main(["compare", str(out), str(out / "earlier-2")]) == 0
    assert main(["export", str(out / "earlier-1"), "spectrum.npz", "--spectrum"]) == 2
    assert f"repeat that command on {out}," in capsys.readouterr().err


def test_a_page_that_was_stopped_leaves_no_table_of_other_outputs(config, run, tmp_path, monkeypatch):
    out = shutil.copytree(run.path, tmp_path / "run")

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxbil.report.html.render", stop)
    with pytest.raises(KeyboardInterrupt):
        jaxbil.run_experiment(config.replace(tokens=["d"], ablations=0), out)
    assert jaxbil.load_runs(out).tables["features"]["label"].tolist() == ["“ d”"]
    assert [path.parent.name for path in out.rglob("features.csv")] == ["earlier-1"]


def test_a_run_that_was_given_a_key_in_vain_is_the_same_run_without_it(config, run, tmp_path):
    out = shutil.copytree(run.path, tmp_path / "run")
    (out / "config.json").write_text((out / "config.json").read_text().replace('"sae_k": 32', '"sae_k": 4'))
    assert main(["report", str(out)]) == 0
    same = config.replace(**{key: run.config[key] for key in ("tokens", "directions", "ablations", "precision")})
    again = jaxbil.run_experiment(same, out)
    assert (again.config["sae_k"], again.results) == (4, run.results)


@pytest.mark.browser
def test_the_page_says_what_drives_a_token_how_exactly_and_what_an_edit_does(run, browser, tmp_path, capsys):
    shutil.copytree(run.path, tmp_path / "run")
    assert main(["report", str(tmp_path / "run")]) == 0
    page, trouble = open_alone(browser, jaxbil.load_runs(tmp_path / "run"), tmp_path)
    found = page.locator("body").inner_text()
    feature = run.tables["features"].iloc[0]
    log_p = run.tables["ablations"].query("feature == 0").set_index("edit")["log_probability"]
    assert f"the fit misses {run.table['fit_unexplained'][0]:.1%}" in found
    assert f"The whole fit has {percent(feature.nonlinear_share_fit)}" in found
    assert f"the whole fitted output changes it by {log_p['whole fit'] - log_p['none']:+.3f}" in found
    assert not re.search(r"firing|Inputs|NaN|nan\b|[+-]0\.00\t[+-]0\.00\t", found)
    assert page.locator("#explorer").count() == 0

    lead = page.locator(".lead").first.inner_text()
    assert lead.startswith(f"“ c”: {verdict_on(feature).lower()}.")
    assert f"the best linear map has r = {feature.r_best_linear:.3f}" in lead
    assert f"explain {percent(feature.nonlinear_share_2)} of what it leaves" in lead
    assert f"Random pairs explain {percent(feature.nonlinear_share_random_2)}" in lead

    probe = page.locator("section", has=page.get_by_role("heading", name="=probe", exact=True))
    scores = run.tables["features"].iloc[1]
    shares = table_rows(probe.locator("#out-1 table"))
    assert [row["2"] for row in shares[::3]] == [
        percent(scores[f"nonlinear_share{view}_2"]) for view in ("", "_random")
    ]
    for title in ("The real MLP", "Eigenvector 1"):  # one answer to each question
        assert probe.get_by_role("heading", name=title).count() == 1
    shown = {}
    for view in ("weights", "whitened", "refined"):
        probe.get_by_label("View").select_option(
            label=next(row["Pairs"] for row in shares if view in row["Pairs"].lower())
        )
        shown[view] = probe.locator("#out-1-eigenvectors").inner_text()
        neuron = run.tables["carriers"].query("feature == 1 and view == @view")["neuron"].iloc[0]
        assert f"The neurons that carry it are {neuron} (" in shown[view]
        assert ("These vectors use data" in shown[view]) == (view != "weights")
    assert HOSTILE in probe.inner_text()
    assert not trouble


def test_trained_saes_are_saved_and_measured_on_other_documents(config, tmp_path):
    settings = {"sae_expansion": 2, "sae_k": 4, "sae_batch_size": 32, "sae_epochs": 8, "sae_learning_rate": 0.02}
    run = jaxbil.run_experiment(config.replace(train_saes=True, leading=1, **settings), tmp_path)
    lm = jaxbil.load_transformer(config.model)
    tokens = np.array(lm.tokenizer(held_out(run))["input_ids"])
    for side in ("in", "out"):
        sae = jaxbil.load_sae(tmp_path / "models" / f"sae-{side}")
        x = np.asarray(lm.activations(tokens, f"mlp-{side}", 0))[:, 1:].reshape(-1, 12)
        unexplained = np.mean((np.asarray(sae(x)) - x) ** 2) / x.var(0).mean()
        assert run.table[f"unexplained_{side}"][0] == pytest.approx(unexplained, rel=1e-3)
        assert unexplained < 0.5
    page = (tmp_path / "report.html").read_text()
    assert f"<td>{run.tables['features']['r_linear'].mean():.3f}</td>" in page
    assert "r of the linear map" in page
    assert "Rank 2, from the weights, plus a linear term fitted on text" in page
    assert "Rank 2, in its own metric, plus the tangent" in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Say what to explain"),
        ({"tokens": "c", "train_saes": True}, "different kinds of output"),
        ({"tokens": "c", "prompts": "a", "against": "b"}, "this run has none"),
        ({"tokens": "c d"}, "not one token"),
        ({"tokens": "c", "features": 1}, "features 0 to 0"),
        ({"tokens": "c", "layer": 2}, "layer must be from 0 to 1"),
        ({"neurons": 1000}, "A neuron of this MLP is a whole number from 0 to"),
        ({"neurons": 1, "layer": None}, "Give the --layer"),
        ({"neurons": 1, "positions": "likely"}, "Only a token can be likely"),
        ({"train_saes": True, "precision": 0.2}, "always get the whole text"),
        ({"tokens": "c", "fit_tokens": 10}, "Too little text.*Raise --fit-tokens"),
        ({"train_saes": True}, "SAEs need"),
    ],
)
def test_a_bad_request_leaves_the_run_that_it_would_replace(config, run, changes, message):
    before = contents(run.path)
    with pytest.raises(jaxbil.JaxbilError, match=message):
        jaxbil.run_experiment(config.replace(**changes), run.path, overwrite=True)
    assert contents(run.path) == before


def test_a_run_cannot_replace_the_fit_that_it_reads(config, run):
    before = contents(run.path)
    with pytest.raises(jaxbil.ConfigError, match="whose fit it reads"):
        jaxbil.run_experiment(config.replace(tokens="d", fit=run.path), run.path, overwrite=True)
    assert contents(run.path) == before


@pytest.mark.draws
def test_a_text_too_short_for_an_r_still_gets_its_page(config, run, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbil.language.circuits.text.FEWEST_DOCUMENTS", 1)
    (tmp_path / "short.txt").write_text("a")
    short = config.replace(tokens="c", fit=run.path, dataset=tmp_path / "short.txt")
    jaxbil.run_experiment(short, tmp_path / "run")
    assert "too few positions to judge" in (tmp_path / "run" / "report.html").read_text()


def test_a_text_that_the_fit_has_wholly_seen_is_refused(config, tmp_path):
    with pytest.raises(jaxbil.DataError, match="a fit or an SAE has seen them: 160"):
        jaxbil.run_experiment(config.replace(tokens="c", train_text=config.dataset, fit_tokens=10**6), tmp_path)


def test_directions_load_from_the_usual_files(tmp_path):
    rows = np.stack([DIRECTION, -DIRECTION])
    np.save(tmp_path / "one.npy", DIRECTION.astype(np.float64))
    np.save(tmp_path / "two.npy", np.asfortranarray(rows))
    safetensors.numpy.save_file({"two": rows}, tmp_path / "named.safetensors")
    assert_allclose(load_directions(tmp_path / "one.npy", 12)["one"], DIRECTION)
    for name in ("two.npy", "named.safetensors"):
        loaded = load_directions(tmp_path / name, 12)
        assert list(loaded) == ["two[0]", "two[1]"]
        assert_allclose(list(loaded.values()), rows)

    np.savez(tmp_path / "probe.npz", weight=rows[:1], bias=np.ones(1))
    assert list(load_directions(tmp_path / "probe.npz", 12)) == ["weight"]

    np.save(tmp_path / "columns.npy", rows.T)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "two.npy").read_bytes()[:-8])
    refusals = {"columns.npy": "one in each row", "cut.npy": "truncated", "gone.npy": "Check the path", "a.csv": ".npy"}
    for name, message in refusals.items():
        with pytest.raises(jaxbil.CheckpointError, match=message):
            load_directions(tmp_path / name, 12)


def test_the_saes_of_an_attempt_that_was_given_up_are_not_analysed(config, run, tmp_path, monkeypatch):
    folder = shutil.copytree(run.path, tmp_path / "run")
    config = config.replace(train_saes=True, sae_expansion=2, sae_k=4, sae_batch_size=32, leading=1, explore=False)
    found = []

    def stop(site, *_):
        found.append(site.outputs.dictionary.config.k)
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxbil.language.circuits.study.Pipeline", stop)
    for k in (4, 3):
        with pytest.raises(KeyboardInterrupt):
            jaxbil.run_experiment(config.replace(sae_k=k), folder, overwrite=True)
    assert found == [4, 3]
