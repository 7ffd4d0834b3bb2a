import json

import numpy as np
import pandas as pd
import pytest
from helpers import contents, open_alone, shared_data
from numpy.testing import assert_allclose
from planted import FEATURE, GROUPS, WIDTH, make_sae, planted, stories

import jaxbil
from jaxbil.analysis.circuits import site
from jaxbil.analysis.circuits.correlation import Tally
from jaxbil.analysis.circuits.examples import BEFORE
from jaxbil.cli import main
from jaxbil.experiments.circuits import spectra

HOSTILE = "</script><script>window.ran=1</script>"
TEXTS = [text.replace("q", HOSTILE) for text in stories()]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    lm, sae_out, sae_in, _ = planted(folder / "tokenizer")
    tokenizer = folder / "tokenizer" / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"q"', json.dumps(HOSTILE)).replace('"Whitespace"', '"WhitespaceSplit"')
    )
    wide = np.random.default_rng(0).standard_normal((8192, WIDTH))
    for name, model in {"lm": lm, "out": sae_out, "in": sae_in, "wide": make_sae(wide, wide, "mlp-out", k=30)}.items():
        jaxbil.save_model(model, folder / name)
    (folder / "text.txt").write_text("\n".join(TEXTS))
    paths = {"model": folder / "lm", "sae_out": folder / "out", "sae_in": folder / "in", "dataset": folder / "text.txt"}
    return jaxbil.CircuitsConfig(**paths, layer=0, ranks=4, leading=1, ablations=1)


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("circuits")
    flags = ["--layer", "0", "--sae-out", config.sae_out, "--sae-in", config.sae_in, "--text", config.dataset]
    words = ["--prompts", "a b", "--against", "b", "--unembed", "a - b", "--inputs-at", "c", "--features", str(FEATURE)]
    assert (
        main(
            [
                "circuits",
                config.model,
                *flags,
                *words,
                "--ranks",
                "4",
                "--leading",
                "1",
                "--ablations",
                "1",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    return jaxbil.load_runs(out)


@pytest.mark.draws  # the page that it rebuilds is opened below
def test_the_command_writes_the_features_and_their_contexts(run, config):
    written = (run.path / "features.csv").read_text()
    assert {"feature", "count", "lambda_1", "lambda_2", "and_score", "r_rank_1", "r_rank_2"} <= set(
        written.split()[0].split(",")
    )
    (run.path / "features.csv").unlink()
    assert main(["report", str(run.path)]) == 0
    assert (run.path / "features.csv").read_text() == written

    lm, sae = jaxbil.load_transformer(config.model), jaxbil.load_sae(config.sae_out)
    tokens = lm.tokenizer(TEXTS, padding=True, return_tensors="np")
    latents = np.asarray(sae.encode(lm.activations(tokens["input_ids"][:, :12], "mlp-out", 0)))[..., FEATURE]
    latents = (latents * tokens["attention_mask"][:, :12])[:, 1:]
    values, words = (run.analysis[f"contexts_out_{part}"][FEATURE] for part in ("values", "tokens"))
    assert_allclose(values[:, BEFORE], np.sort(latents.max(1))[::-1][:6], atol=1e-4)
    best = latents.max(1).argmax()
    assert "".join(run.analysis["words"][words[0]]).split()[1] == TEXTS[best].split()[0]
    assert values[0].sum() == pytest.approx(latents[best, : latents[best].argmax() + 5].sum(), rel=1e-4)


def test_an_interrupted_pass_resumes(run, config, tmp_path, monkeypatch):
    monkeypatch.setattr(site, "BATCH_TOKENS", 200)
    config = config.replace(ablations=0)
    add = Tally.add

    def add_only_the_first(tally, batch):
        if batch.first_document:
            raise KeyboardInterrupt
        add(tally, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tally, "add", add_only_the_first)
        jaxbil.run_experiment(config, tmp_path)
    monkeypatch.setattr(spectra, "decompose", lambda *_, **__: pytest.fail("decomposed again"))
    resumed = jaxbil.run_experiment(config, tmp_path)
    assert resumed.results["resumed_from_step"] == 16
    pd.testing.assert_frame_equal(resumed.tables["features"], run.tables["features"], atol=1e-4)
    assert_allclose(resumed.analysis["contexts_in_values"], run.analysis["contexts_in_values"], atol=1e-4)


def test_nothing_is_overwritten(run, config, tmp_path):
    before = contents(run.path)
    with pytest.raises(jaxbil.StorageError, match="another config"):
        jaxbil.run_experiment(config.replace(documents=5), run.path)
    assert contents(run.path) == before
    (tmp_path / "features.csv").write_text("mine")
    with pytest.raises(jaxbil.StorageError, match="features.csv"):
        jaxbil.run_experiment(config, tmp_path, overwrite=True)
    with pytest.raises(jaxbil.InputError, match="features 0 to 23"):
        jaxbil.run_experiment(config.replace(features=24), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_run_is_known_by_its_models_not_by_their_paths(config, run, tmp_path):
    same = jaxbil.CircuitsConfig(**{key: run.config[key] for key in jaxbil.CircuitsConfig.model_fields})
    assert jaxbil.run_experiment(same.replace(model=config.model + "/"), run.path).results == run.results
    jaxbil.save_model(make_sae(np.eye(WIDTH), np.eye(WIDTH), "mlp-out", k=5), tmp_path / "other-k")
    with pytest.raises(jaxbil.StorageError, match="sae_out_fingerprint"):
        jaxbil.run_experiment(same.replace(sae_out=tmp_path / "other-k"), run.path)


@pytest.mark.draws
def test_runs_are_compared_on_two_corpora(run, config, tmp_path, capsys):
    other = jaxbil.run_experiment(config.replace(documents=30, sae_in=None, ablations=0), tmp_path / "other")
    rows = jaxbil.compare_circuits({"all": run, "half": other}, [FEATURE])
    assert rows["count"].tolist() == [r.tables["features"]["count"][FEATURE] for r in (run, other)]
    command = ["compare", str(run.path), str(other.path), "--features", "3", "--out", str(tmp_path / "page")]
    assert (main(command), main(command)) == (0, 2)
    assert "Above 0.75" in capsys.readouterr().out
    other.analysis["site"][2] = "another"
    with pytest.raises(jaxbil.InputError, match="do not match"):
        jaxbil.compare_circuits([run, other], [FEATURE])


@pytest.mark.browser
def test_the_browser_opens_a_circuit(browser, run, tmp_path):
    page, trouble = open_alone(browser, run, tmp_path)
    assert page.locator("#feature .name").inner_text() == f"Output feature {FEATURE}"
    assert page.locator("#feature mark").count() >= 6
    page.locator(".heat").get_by_role("button").filter(has_text=f"{GROUPS[1][2]} ").first.click()
    assert page.locator("#feature .name").inner_text() == f"Input feature {GROUPS[1][2]}"
    assert "Drives these" in page.inner_text("#feature")
    page.get_by_label("Side").select_option("in")
    assert page.inner_text("#found") == "1 to 12 of 48"
    assert trouble == []


@pytest.mark.browser
def test_the_browser_sorts_and_searches_8192_features_and_keeps_text_as_text(browser, config, tmp_path):
    wide = config.replace(sae_out=config.sae_out.removesuffix("out") + "wide", sae_in=None, ranks=2, ablations=0)
    run = jaxbil.run_experiment(wide, tmp_path / "run")
    page, trouble = open_alone(browser, run, tmp_path)
    rows = page.locator("#features tbody tr")
    page.get_by_role("button", name="Tokens").click()
    assert (page.inner_text("#found"), rows.count()) == ("1 to 12 of 8192", 12)
    assert int(rows.first.locator("td").nth(1).inner_text()) == run.tables["features"]["count"].max()
    page.get_by_label("Search").fill("8191")
    assert rows.count() == 1
    page.get_by_label("Search").fill("<script>")
    rows.first.click()
    assert HOSTILE in page.inner_text("#feature")
    assert (page.evaluate("window.ran"), trouble) == (None, [])


@pytest.mark.real_data
def test_stories_lm_matches_the_float64_reference(tmp_path):
    folder = shared_data("stories-lm")
    saes = {f"sae_{side}": folder / "scope" / f"2-mlp-{side}-x8-k16" for side in ("in", "out")}
    means = {1: 0.469, 2: 0.607, 4: 0.714, 8: 0.789, 16: 0.854, 32: 0.925, 128: 1.0}
    text = shared_data("tinystories/valid.jsonl.gz")
    config = jaxbil.CircuitsConfig(
        model=folder / "model", layer=2, **saes, dataset=text, ranks=list(means), leading=1, ablations=0
    )
    row = jaxbil.run_experiment(config, tmp_path).table.iloc[0]
    assert (row.tokens, row.features_with_r) == (126_627, 1024)
    assert_allclose([row[f"mean_r_rank_{rank}"] for rank in means], list(means.values()), atol=0.001)
    assert_allclose([row.unexplained_in, row.unexplained_out], [0.10, 0.16], atol=0.02)
    assert row.eigenpair_error < 1e-5
    expected = np.load(folder / "expected.npz")["eigenvalues_top4"]
    assert_allclose(pd.read_csv(tmp_path / "features.csv")[["lambda_1", "lambda_2"]], expected[:, :2], atol=1e-4)
