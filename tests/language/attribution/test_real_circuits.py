"""What attribution finds in SmolLM2 and GPT-2. docs/results.md records these figures."""

import gzip
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import shared_data
from numpy.testing import assert_allclose

import jaxbil
from jaxbil.cli import main
from jaxbil.language.attribution import verdict
from jaxbil.language.attribution.record import names_of

pytestmark = pytest.mark.real_models

ROOT = Path(__file__).parents[3]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
FEELING = " happy - sad"
NEGATIONS, HELD_OUT = (
    (ROOT / "examples" / f"negation{name}.txt").read_text().splitlines() for name in ("", "-held-out")
)


@pytest.fixture(scope="module")
def smollm2():
    return jaxbil.load_transformer(SMOLLM2)


@pytest.fixture(scope="module")
def gpt2():
    return jaxbil.load_transformer("openai-community/gpt2")


def assert_leaders(units, expected):
    assert names_of(units.head(len(expected))) == list(expected)
    assert_allclose(units["share"].head(len(expected)), list(expected.values()), atol=1.5e-3)


def test_the_readmes_first_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert f'jaxbil attribute {SMOLLM2} "{NEGATIONS[0]}" --answer "{FEELING}"' in (ROOT / "README.md").read_text()
    assert main(["attribute", SMOLLM2, NEGATIONS[0], "--answer", FEELING]) == 0
    assert jaxbil.load_runs("runs/attribute").table["effect"].item() == pytest.approx(7.407, abs=1e-3)
    units = pd.read_csv("runs/attribute/units.csv")
    assert_leaders(units, {"neuron 13.658": 0.235, "neuron 10.1173": 0.125, "neuron 11.371": 0.111})
    assert units["share"].sum() == pytest.approx(1, abs=1e-4)
    values = jaxbil.load_runs("runs/attribute").tables["leaders_values"]
    assert_allclose(
        values.query("unit == 'neuron 13.658' and quantity == 'gate'")["value"], [-3.3, -0.2, 0.6, 1.6], atol=0.05
    )
    said = " ".join(capsys.readouterr().out.split())
    assert all(words in said for words in ("It is a threshold", "Head 9.5 brings", "of 46,350"))


def test_five_templates_of_one_form(smollm2):
    found = jaxbil.attribute(smollm2, NEGATIONS[:5], FEELING)
    assert found.layers.loc[9:13, "neuron"].sum() == pytest.approx(0.80, abs=0.01)
    assert found.layers["head"].sum() == pytest.approx(0.12, abs=0.01)
    left = [found.remaining(count, form) for form in (HELD_OUT[:4], HELD_OUT[4:8]) for count in (10, 30)]
    assert_allclose(left, [0.54, 0.14, 0.60, 0.20], atol=0.05)


def test_thirty_units_remove_most_of_negation_on_held_out_templates_of_six_forms(smollm2):
    assert len(HELD_OUT) == 24
    assert jaxbil.attribute(smollm2, NEGATIONS, FEELING).remaining(30, HELD_OUT) <= 0.2


@pytest.mark.real_data
def test_the_leading_neuron_fires_on_a_negated_bad_thing(smollm2):
    lines = gzip.decompress((shared_data("tinystories") / "valid.jsonl.gz").read_bytes()).splitlines()
    stories = [json.loads(line)["text"] for line in lines]
    text = [*stories[:8], *(story for story in stories if "no longer angry" in story)]
    top = jaxbil.attribute(smollm2, NEGATIONS[0], FEELING, leading=1).passages(text).iloc[0]
    assert (top["before"] + top["token"]).endswith("no longer angry")


def test_shares_that_cancel_are_said_to(smollm2):
    found = jaxbil.attribute(smollm2, "The official {language|capital} of {France|Germany} is", " Paris - Berlin")
    assert names_of(found.units.head(1)) == ["head 29.0"]
    assert found.units["share"][0] < -0.5
    assert verdict.warnings(found._first_results)[0].startswith("Large shares cancel")


def test_gpt2s_duplicate_token_heads_match_the_two_names(gpt2):
    found = jaxbil.attribute(
        gpt2, "When Mary and {John|Tom} went to the store, {John|Tom} gave a drink to", " Mary - John"
    )
    assert found.effect == pytest.approx(4.383, abs=1e-3)
    heads = {"head 5.5": 0.185, "head 11.10": 0.105, "head 0.1": 0.104, "head 0.10": 0.095, "head 3.0": 0.089}
    assert_leaders(found.units, heads)
    duplicates = found.leaders.units.set_index("unit").loc[["head 0.1", "head 0.10", "head 3.0"]]
    assert duplicates["how"].tolist() == ["match"] * 3
    # What counts in head 0.1 is the attention that a duplicate draws away from its own token.
    assert duplicates["attends_to"].tolist() == [" John| Tom #2", " John| Tom #1", " John| Tom #1"]


def test_one_gradient_agrees_with_patching_all_of_gpt2s_heads(gpt2):
    template = "When Mary and John went to the store, {Mary|John} gave a drink to"
    found = jaxbil.attribute(gpt2, template, " Mary - John")
    assert found.effect == pytest.approx(3.795, abs=1e-3)
    heads = found.units[found.units["kind"] == "head"]
    assert_leaders(heads, {"head 8.10": 0.305, "head 10.7": -0.213, "head 7.3": 0.204, "head 7.9": 0.185})
    assert heads.set_index(["layer", "index"])["patched"][5, 5] == pytest.approx(0.152, abs=1.5e-3)

    first, second = (template.replace("{Mary|John}", name) for name in ("Mary", "John"))
    mary, john = gpt2.tokenizer(" Mary John")["input_ids"]
    logits = np.array(
        [
            gpt2.patch(first, second, "attn-heads", layer, head=head)[-1]
            for layer, head in heads[["layer", "index"]].values
        ]
    )
    moved = (logits[:, mary] - logits[:, john] - found.prompts["answer_0"][0]) / found.effect
    assert len(moved) == 144
    assert np.corrcoef(moved, heads["estimate"])[0, 1] > 0.98
    assert_allclose(moved[:5], heads["patched"][:5], atol=1e-3)


@pytest.mark.real_data
def test_greater_than_finds_the_published_heads(gpt2):
    script = runpy.run_path(str(ROOT / "scripts" / "greater_than.py"))
    found = script["attribute"](gpt2, pd.read_csv(shared_data("prompts") / "greater-than.csv").head(40), leading=0)
    heads = found.units.query("kind == 'head' and share > 0").head(7)
    assert sorted(zip(heads["layer"], heads["index"], strict=True)) == script["PUBLISHED_HEADS"]
