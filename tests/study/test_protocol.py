"""Every study judges its claims against the paper's protocol in one way, and on finished seeds alone."""

import numpy as np
import pandas as pd
import pytest

import jaxbil
from jaxbil import sweep
from jaxbil.classifiers.studies import challenge, cp, masks, noise, sizes, transfer
from jaxbil.classifiers.studies.transfer import DISSIMILAR, SIMILAR, rank_column
from jaxbil.study.claims import Protocol


def table_of(seeds, finished, measures, **axes):
    """Each measure is 0.5, or NaN in the seeds after the first `finished`, which diverged."""
    table = pd.DataFrame(sweep.grid(seed=seeds, **axes))
    table["diverged"] = ~table["seed"].isin(seeds[:finished])
    return table.assign(**dict.fromkeys(measures, np.where(table["diverged"], np.nan, 0.5)))


def noise_claims(config, finished):
    table = table_of(config.seeds, finished, ["accuracy", "effective_rank_embed", "roughness"], noise=config.noise)
    table["accuracy"] += table["noise"].where(table["noise"] <= 0.5, -0.4)
    return noise.judge(table, Protocol(config, jaxbil.NoiseConfig()))


def size_claims(config, finished):
    table = table_of(config.seeds, finished, ["accuracy", "accuracy_top20"], width=config.width, accuracy_top2=[0.1])
    seeds = config.seeds[:finished]
    pairs = pd.DataFrame(sweep.grid(width=config.width, first_seed=seeds, second_seed=seeds, rank=[1], cosine=[0.9]))
    pairs["cosine_control"] = 0.2
    return sizes.judge(table, pairs.query("first_seed < second_seed"), Protocol(config, jaxbil.SizeConfig()))


def challenge_claims(config, finished, accuracy=0.99):
    table = table_of(config.seeds, finished, ["effective_rank_embed"], regime=list(config.regimes))
    table = table.assign(accuracy=accuracy, majority=0.94, target_cosine=0.7, target_cosine_control=0.2)
    return challenge.judge(table, Protocol(config, jaxbil.ChallengeConfig()))


def mask_claims(config, finished):
    table = table_of(config.seeds, finished, [], regime=list(masks.REGIMES))
    axes = {"mask": ["weights", "random"], "method": ["study"], "strength": config.strengths, "accuracy": [0.5]}
    effects = table[~table["diverged"]].merge(pd.DataFrame(sweep.grid(**axes)), how="cross")
    return masks.judge(table, effects, Protocol(config, jaxbil.MaskConfig()))


def cp_table(config, finished):
    measures = ["accuracy", "effective_rank_input", "localisation_factors", "localisation_eigenvectors"]
    dense = table_of(config.seeds, finished, measures, variant=["dense"], rank=[256], weight_decay=config.dense)
    factored = table_of(
        config.seeds, finished, measures, variant=config.variants, rank=config.ranks, weight_decay=[0.1]
    )
    return pd.concat([dense, factored], ignore_index=True)


def cp_claims(config, finished):
    return cp.judge(cp_table(config, finished), Protocol(config, jaxbil.CPConfig()))


def transfer_claims(config, finished):
    measures = ["on_main", "on_digits", "on_usps", *(f"{letter}_as_{digit}" for digit, letter in SIMILAR)]
    measures += [f"others_as_{digit}" for digit, _ in SIMILAR]
    table = table_of(config.seeds, finished, measures, source=["main", "digits"], regime=["none", "full"])
    measures = ["similar", "dissimilar", "p_permutation", *map(rank_column, (*SIMILAR, *DISSIMILAR))]
    tests = table_of(config.seeds, finished, measures, measure=["exact", "published", "cosine"]).dropna()
    return transfer.judge(table, tests, Protocol(config, jaxbil.TransferConfig()), {}, {"main": 0.1, "digits": 0.1})


def verdicts(claims):
    return {claim.record()["verdict"] for claim in claims}


@pytest.mark.parametrize(
    ("judge", "config"),
    [
        (noise_claims, jaxbil.NoiseConfig()),
        (size_claims, jaxbil.SizeConfig()),
        (challenge_claims, jaxbil.ChallengeConfig()),
        (mask_claims, jaxbil.MaskConfig()),
        (cp_claims, jaxbil.CPConfig()),
        (transfer_claims, jaxbil.TransferConfig()),
    ],
)
def test_only_finished_seeds_count(judge, config):
    assert verdicts(judge(config, 5)) <= {"reproduced", "inconclusive", "not reproduced"}
    assert verdicts(judge(config.replace(seeds=range(7)), 5)) <= {"reproduced", "inconclusive", "not reproduced"}
    assert {claim.differences for claim in judge(config, 4)} == {("4 of the 5 seeds needed",)}
    assert verdicts(judge(config, 1)) <= {"not comparable", "not tested"}
    assert verdicts(judge(config.replace(epochs=3), 5)) == {"not comparable"}
    assert all(claim.control for claim in judge(config, 5))


def test_the_challenge_is_judged_only_on_models_that_beat_the_commoner_answer():
    config = jaxbil.ChallengeConfig()
    assert challenge_claims(config, 5)[0].record()["verdict"] == "reproduced"
    assert challenge_claims(config.replace(regimes=["full"]), 5)[0].record()["verdict"] == "reproduced"
    failed = challenge_claims(config, 5, accuracy=0.75)[0]
    assert failed.record()["verdict"] == "not tested"
    assert "5 of 5 models" in failed.note


def test_further_grid_values_neither_spoil_a_claim_nor_enter_it():
    paper = jaxbil.NoiseConfig()
    accuracy = noise_claims(paper.replace(noise=(*paper.noise, 2.0)), 5)[1].record()
    assert (accuracy["verdict"], accuracy["mean"]) == ("reproduced", pytest.approx(50))
    assert verdicts(noise_claims(paper.replace(noise=(0.0, 0.5)), 5)) == {"not comparable"}


def test_each_cp_claim_needs_the_ranks_and_baselines_that_it_is_about():
    def comparable(**changes):
        return [(claim.label, not claim.differences) for claim in cp_claims(jaxbil.CPConfig(**changes), 5)]

    assert comparable(ranks=(32, 64, 128, 256, 512)) == comparable()
    assert comparable(ranks=32, variants="fixed") == [("Table 13", True), *[("§6.2", False)] * 2, ("§6.3", False)]
    assert comparable(dense=1000.0)[-3:] == [("§6.2", True), ("§6.2", False), ("§6.3", False)]


@pytest.mark.parametrize(("cp_rank", "verdict"), [(12, "reproduced"), (18, "not reproduced")])
def test_the_widest_scaled_cp_models_are_set_against_the_dense_model_with_weight_decay(cp_rank, verdict):
    config = jaxbil.CPConfig()
    table = cp_table(config, 5).assign(effective_rank_input=99.0)
    table.loc[table["weight_decay"] == 1, "effective_rank_input"] = 10
    table.loc[table["variant"].isin(["lambda", "gated"]) & (table["rank"] == 256), "effective_rank_input"] = cp_rank
    claim = cp.judge(table, Protocol(config, config))[-2].record()
    assert (claim["mean"], claim["verdict"]) == (pytest.approx(cp_rank / 10), verdict)
