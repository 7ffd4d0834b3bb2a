"""From `jaxbil attribute` to `jaxbil circuits`."""

import dataclasses
import shlex

import numpy as np
import pytest
from families import altered
from helpers import contents, open_alone
from ordinary import random_texts
from toy_transformer import write_tokenizer

import jaxbil
from jaxbil.cli import main
from jaxbil.language.attribution.record import AttributionRecord
from jaxbil.language.circuits.attributed import with_attribution
from jaxbil.language.circuits.shares import views_in_order
from jaxbil.storage.folder import RunFolder
from jaxbil.study.runs import Runs

pytestmark = pytest.mark.slow

TEMPLATES = [f"{start} {{a|b}} {{c|d e}} f" for start in ("g", "h", "i j", "k", "l m", "n", "o", "p", "q", "a b")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's here")
    write_tokenizer(altered("gpt2", folder / "lm"))
    (folder / "text.txt").write_text("\n".join(random_texts(120, 0)))
    flags = ["--answer", "g - h", "--text", str(folder / "text.txt"), "--out", str(folder / "found")]
    for more in ([], ["--overwrite"]):  # a replacement's page must name the folder that it will have
        assert main(["attribute", str(folder / "lm"), *TEMPLATES, *flags, *more]) == 0
    return folder


@pytest.mark.browser
def test_the_pages_next_command_explains_the_leading_neuron_and_checks_it_on_the_templates(folder, browser, tmp_path):
    found = jaxbil.load_runs(folder / "found")
    command = open_alone(browser, found, tmp_path)[0].inner_text(".command")
    assert main([*shlex.split(command)[1:], "--ranks", "2", "--ablations", "1"]) == 0
    run = jaxbil.load_runs(folder / "found-circuits")
    leader = found.tables["units"].query("kind == 'neuron' and share > 0").iloc[0]
    layer, scores = int(leader["layer"]), run.tables["features"].iloc[0]
    assert (run.config["layer"], scores["label"]) == (layer, f"neuron {layer}.{leader['index']}")

    lm = jaxbil.load_transformer(folder / "lm")
    circuits = jaxbil.Circuits(lm, layer, neurons=leader["index"], fit=jaxbil.load_quadratic(run, layer, lm))
    readout = np.asarray(circuits._site.outputs.readout[0])
    g, h = lm.tokenizer.convert_tokens_to_ids(["g", "h"])

    def effects(model):
        total = np.zeros(2)
        for template in found.tables["prompts"].query("held_out")["template"]:
            for first, second, sign in (("a", "c", 1), ("b", "c", -1), ("a", "d e", -1), ("b", "d e", 1)):
                tokens = lm.tokenizer(template.replace("{a|b}", first).replace("{c|d e}", second))["input_ids"][:-1]
                logits = np.asarray(model(tokens), np.float64)[-1]
                output = np.asarray(model.activations(tokens, "mlp-out", layer), np.float64)[1:] @ readout
                total += sign * np.array([output.sum(), logits[g] - logits[h]])
        return total / 5

    before, after = effects(lm), effects(circuits.edited(0, view=views_in_order(scores)[0]))
    rows = run.tables["templates"].query("edit == 'eigenpairs'").set_index("measure").loc[["output", "answer"]]
    assert rows["effect"].tolist() == pytest.approx(before, abs=1e-4)
    assert rows["left"].tolist() == pytest.approx(after / before, abs=5e-3)
    lead = open_alone(browser, run, tmp_path)[0].locator(".lead").nth(1).inner_text()
    assert "On the attribution's 5 held-out templates" in lead
    assert f"keeps {rows['left']['output']:.0%} (95% interval" in lead


def test_an_attribution_that_cannot_serve_is_refused_and_kept(folder, tmp_path):
    write_tokenizer(altered("gemma2", tmp_path / "other"))
    config = jaxbil.CircuitsConfig(model=folder / "lm", attribution=folder / "found", dataset=folder / "text.txt")
    before = contents(folder / "found")
    refusals = {
        "whose weights or tokenizer differ": {"model": tmp_path / "other"},
        "No neuron of layer 7": {"layer": 7},
        "Add --layer": {"neurons": 1},
        "different kinds of output": {"train_saes": True},
    }
    for message, changes in refusals.items():
        with pytest.raises(jaxbil.ConfigError, match=message):
            jaxbil.run_experiment(config.replace(**changes), tmp_path / "run")
    with pytest.raises(jaxbil.ConfigError, match="would replace the attribution"):
        jaxbil.run_experiment(config, folder / "found", overwrite=True)
    assert contents(folder / "found") == before


def test_an_attribution_without_its_templates_says_that_the_check_is_missing(folder, tmp_path, monkeypatch, caplog):
    config = jaxbil.CircuitsConfig(model=folder / "lm", attribution=folder / "found", dataset=folder / "text.txt")
    record = jaxbil.load_runs(folder / "found").record(AttributionRecord)
    for checked in (record.checked, None):
        monkeypatch.setattr(Runs, "record", lambda *_, checked=checked: dataclasses.replace(record, checked=checked))
        assert with_attribution(config, RunFolder(tmp_path))[0].neurons
        assert ("kept no templates" in caplog.text) == (checked is None)
