import jax
import numpy as np
import pandas as pd
import pytest

import jaxbil
from jaxbil.boolean.study import study, task
from jaxbil.boolean.study.claims import judge


def table_of(config, diverged="seed < 0", **measures):
    """Every net has these `measures`, but for those that `diverged` picks."""
    table = pd.DataFrame(study.members_of(config)).assign(**measures)
    table["diverged"] = table.eval(diverged)
    table.loc[table["diverged"], list(measures)] = np.nan
    return table


def verdicts(config, table, emergence=None):
    return [claim.record()["verdict"] for claim in judge(config, table, emergence)]


@pytest.mark.parametrize(
    ("seeds", "diverged", "verdict"),
    [(10, "seed < 0", "reproduced"), (10, "seed > 0", "not comparable"), (11, "seed == 3", "reproduced")],
)
def test_claims_need_enough_finished_seeds(seeds, diverged, verdict):
    config = jaxbil.load_config("boolean.py:cnf", seeds=range(seeds))
    table = table_of(config, diverged, positive_rows=0.2, uncoded=0.0)
    assert verdicts(config, table) == [verdict, verdict]  # one is pooled, and one has a value a seed


def test_a_diverged_net_counts_only_against_the_claims_about_it():
    config = jaxbil.load_config("boolean.py:and-or")
    table = table_of(config, "family == 'or' and seed == 4", mean_bias=-0.5)
    table.loc[table.eval("family == 'or' and not diverged"), "mean_bias"] = 0.0
    of_and, of_or = judge(config, table, None)
    assert of_and.record()["verdict"] == "reproduced"
    assert of_or.differences == ("9 of the 10 seeds needed",)


def test_a_claim_about_accurate_nets_counts_the_diverged_ones_too():
    config = jaxbil.load_config("boolean.py:pair-recovery")
    table = table_of(config, "seed == 0 and hidden == 16", accuracy=1.0, paired=1.0)
    assert verdicts(config, table) == ["not comparable", "not tested"]


@pytest.mark.parametrize("further", [{"hidden": (4, 16)}, {"embedding": ("random", "identity")}])
def test_further_values_are_left_out(further):
    config = jaxbil.load_config("boolean.py:cnf", **further)
    table = table_of(config, "hidden == 4 and seed == 0", positive_rows=0.2, uncoded=0.0)
    table.loc[table.eval("hidden == 4 or embedding == 'random'"), ["positive_rows", "uncoded"]] = 1.0
    assert [claim.values for claim in judge(config, table, None)] == [[pytest.approx(80)], [0] * 10]
    assert verdicts(config, table) == ["reproduced", "reproduced"]


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"embedding": "hadamard"}, "reproduced"),
        ({"hidden": 8}, "not comparable"),
        ({"wide_biases": True}, "not comparable"),
    ],
)
def test_only_the_embedding_may_replace_the_papers(change, verdict):
    config = jaxbil.load_config("boolean.py:cnf", **change)
    assert verdicts(config, table_of(config, positive_rows=0.2, uncoded=0.0)) == [verdict, verdict]


@pytest.mark.parametrize(("diverged", "verdict"), [("hidden == 4", "reproduced"), ("seed == 9", "not comparable")])
def test_claims_about_the_course_of_training_follow_the_same_rules(diverged, verdict):
    config = jaxbil.load_config("boolean.py:emergence", hidden=(4, 32))
    table = table_of(config, diverged, negative_1P3N=2.0, negative_2P2N=1.0)
    nets = table[~table["diverged"]]
    start = pd.DataFrame({"epoch": 0.0, "positive_4P": nets["hidden"] / 32, "positive_4P_by_chance": 1.0})
    emergence = pd.concat([start, start.assign(epoch=2.0, positive_4P=3 * start["positive_4P"])])
    emergence = pd.concat([emergence, start.assign(epoch=20.0, positive_4P=5.0)])
    assert [set(claim.values) for claim in judge(config, table, emergence)] == [{1}, {3}, {2}]
    assert verdicts(config, table, emergence) == [verdict] * 3


@pytest.mark.parametrize(
    ("settings", "wide", "parts"),
    [
        ({}, False, 1),
        ({"topic": "consecutive"}, True, 1),
        ({"topic": "emergence"}, False, 5),
        ({"topic": "consecutive", "wide_biases": False}, False, 1),
        ({"topic": "emergence", "track_emergence": False}, False, 1),
        ({"wide_biases": True, "track_emergence": True}, True, 5),
    ],
)
def test_the_topic_decides_only_the_keys_left_unset(settings, wide, parts):
    config = jaxbil.BooleanConfig(**settings).resolved()
    made = task.make_task(config, "relu", inputs=16, hidden=32, outputs=1, embedding="identity", examples=640)
    assert (np.abs(made.init(jax.random.key(0), {})["b1"]).max() > 16**-0.5) == wide
    assert made.parts == parts
    assert bool(made.keep) == (parts > 1)


@pytest.mark.parametrize(("uncoded", "verdict"), [(2.0, "reproduced"), (0.0, "inconclusive")])
def test_a_claim_that_untrained_nets_meet_is_inconclusive(uncoded, verdict):
    config = jaxbil.load_config("boolean.py:cnf")
    table = table_of(config, positive_rows=0.2, uncoded=0.0)
    claims = judge(config, table, None, table.assign(positive_rows=0.5, uncoded=uncoded))
    assert [claim.record()["control_mean"] for claim in claims] == [50, uncoded]
    assert [claim.record()["verdict"] for claim in claims] == ["reproduced", verdict]


@pytest.mark.parametrize(("paired", "verdict"), [(0.94, "not reproduced"), (0.2, "reproduced")])
def test_pairs_count_as_not_found_only_if_most_are_not(paired, verdict):
    config = jaxbil.load_config("boolean.py:pair-recovery")
    table = table_of(config, accuracy=1.0, paired=1.0)
    table.loc[table["examples"] == 128, ["accuracy", "paired"]] = 0.8, paired
    claim = judge(config, table, None)[1].record()
    assert (claim["verdict"], claim["control_mean"]) == (verdict, 100)
