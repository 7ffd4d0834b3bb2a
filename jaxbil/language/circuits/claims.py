"""The language claims of the reproduction study's Table 1."""

import math
from collections.abc import Collection, Sequence

import pandas as pd

from jaxbil.language.circuits.columns import HELD_OUT_R_LINEAR
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.search import RANDOM_DECOMPOSED
from jaxbil.language.circuits.statistics import share_well_predicted
from jaxbil.study.claims import Claim

# Table 3's per cent of features above 0.75, by output SAE.
_PUBLISHED = {
    "tdooms/ts-medium-scope/4-mlp-out-x4-k30": 32.3,
    "tdooms/fw-small-scope/8-mlp-out-x4-k30": 64.5,
    "tdooms/fw-medium-scope/10-mlp-out-x8-k30": 44.5,
}
_NEGATION = "tdooms/fw-medium-scope/7-mlp-out-x8-k30"
_PUBLISHED_TOKENS = 1_572_864  # section 3.4


def is_published_sae(sae_out: str | None) -> bool:
    return sae_out in (*_PUBLISHED, _NEGATION)


def judge(analyses: Sequence[CircuitAnalysis], sae_out: str = "") -> list[Claim]:
    """An analysis for each seed that finished.

    The reproduction study trains nothing for these claims, so there is no `Protocol` to compare. Only its own SAEs
    count, on as much text as it read.
    """
    return [
        Claim(
            label="L1",
            statement="SAE features are interpretable",
            measure="judged by eye",
            note="Read their contexts in the feature explorer.",
        ),
        _and_gates(analyses, sae_out),
        _low_rank(analyses, sae_out),
        _sparse_interactions(analyses, sae_out),
        Claim(
            label="L5",
            statement="The low rank holds across models",
            measure="r at rank 2, by model",
            note="Set several runs side by side with `jaxbil compare`.",
        ),
    ]


def _and_gates(analyses: Sequence[CircuitAnalysis], sae_out: str) -> Claim:
    """This reads only the weights, so any text will do."""
    controls = [analysis.random_directions for analysis in analyses if analysis.random_directions is not None]
    control = "the two strongest of random output directions"
    differences = _other_saes(sae_out, [_NEGATION])
    if controls:
        control = f"the two strongest of {int(controls[0].count):,} random output directions, as long as the features'"
        if controls[0].count > RANDOM_DECOMPOSED:
            control += f", sought among the {RANDOM_DECOMPOSED} whose matrices are largest"
    else:
        differences += ("no random directions were measured as a control",)
    return Claim(
        label="L2",
        statement="The strongest circuits are AND gates",
        measure="the lower product score of the two strongest features",
        values=[_lower_product_score(analysis.features) for analysis in analyses],
        control=control,
        control_values=[_lower_product_score(directions.scores) for directions in controls],
        above=0.5,
        differences=differences,
        note=(
            "Appendix D.2.1 asks for two eigenvalues of opposite sign that hold most of the interaction. A score above "
            "0.5 implies both; the score is jaxbil's."
        ),
    )


def _low_rank(analyses: Sequence[CircuitAnalysis], sae_out: str) -> Claim:
    explored = [analysis.features for analysis in analyses if HELD_OUT_R_LINEAR in analysis.features]
    differences = _other_saes(sae_out, _PUBLISHED) + _short_text(analyses)
    if not explored:
        differences += ("explore is off, so no linear map was measured as a control",)
    return Claim(
        label="L3",
        statement="Most features are well described at rank 2",
        measure="% of features with r above 0.75",
        published=_PUBLISHED.get(sae_out),
        values=[100 * share_well_predicted(analysis.features) for analysis in analyses],
        control="the MLP's best linear map in place of the two eigenpairs, on held-out documents",
        control_values=[100 * share_well_predicted(features, HELD_OUT_R_LINEAR) for features in explored],
        above=50,
        differences=differences,
        note="The reproduction study has 32, 65 and 45 for its three models, counting padding, which is left out here.",
    )


def _sparse_interactions(analyses: Sequence[CircuitAnalysis], sae_out: str) -> Claim:
    """Only features that fire take part, on both sides, so this too depends on the amount of text."""
    return Claim(
        label="L4",
        statement="Interactions are sparse",
        measure="the top 100 pairs' share of the squared interactions ÷ chance; median of the strongest features",
        values=map(_sparsity, analyses),
        control="chance, which is divided out: the same share with the input SAE's coordinates shuffled",
        above=2,
        differences=_other_saes(sae_out, [_NEGATION]) + _short_text(analyses),
        note="The reproduction study judges by eye; the measure and threshold are jaxbil's. It needs an input SAE.",
    )


def _other_saes(sae_out: str, published: Collection[str]) -> tuple[str, ...]:
    return () if sae_out in published else ("the model and SAEs are not those of the reproduction study",)


def _short_text(analyses: Sequence[CircuitAnalysis]) -> tuple[str, ...]:
    counts = [int(analysis.token_count) for analysis in analyses if analysis.token_count is not None]
    if len(counts) < len(analyses):
        return ("the amount of text was not recorded",)
    fewest = min(counts, default=0)
    return () if fewest >= _PUBLISHED_TOKENS else (f"{fewest:,} of the {_PUBLISHED_TOKENS:,} tokens needed",)


def _lower_product_score(scores: pd.DataFrame) -> float:
    if len(scores) < 2:
        return math.nan
    return float(scores.nlargest(2, "strength")["product_score"].min(skipna=False))


def _sparsity(analysis: CircuitAnalysis) -> float:
    if analysis.strongest is None:
        return math.nan
    return float((analysis.strongest["share"] / analysis.strongest["chance_share"]).median())
