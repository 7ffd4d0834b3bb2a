"""The language claims of the study's Table 1."""

import math
from collections.abc import Collection, Sequence

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.circuits.measure import share_well_predicted
from jaxbil.experiments.circuits.record import CircuitAnalysis

# Table 3's per cent of features above 0.75, by output SAE.
_PUBLISHED = {
    "tdooms/ts-medium-scope/4-mlp-out-x4-k30": 32.3,
    "tdooms/fw-small-scope/8-mlp-out-x4-k30": 64.5,
    "tdooms/fw-medium-scope/10-mlp-out-x8-k30": 44.5,
}
_NEGATION = "tdooms/fw-medium-scope/7-mlp-out-x8-k30"


def is_of_the_study(sae_out: str | None) -> bool:
    return sae_out in (*_PUBLISHED, _NEGATION)


def judge(analyses: Sequence[CircuitAnalysis], sae_out: str = "") -> list[Claim]:
    """An analysis for each seed that finished.

    The study trains nothing for these claims, so there is no `Protocol` to compare: only its own SAEs count.
    """

    def differences(published_saes: Collection[str]) -> tuple[str, ...]:
        return () if sae_out in published_saes else ("the model and SAEs are not those of the study",)

    return [
        Claim(
            label="L1",
            statement="SAE features are interpretable",
            measure="judged by eye",
            note="Read their contexts in the feature explorer.",
        ),
        Claim(
            label="L2",
            statement="The strongest circuits are AND gates",
            measure="how many of the two strongest features have top eigenvalues of opposite sign",
            published=2,
            values=map(_and_gates, analyses),
            above=1.5,
            differences=differences([_NEGATION]),
        ),
        Claim(
            label="L3",
            statement="Most features are well described at rank 2",
            measure="% of features with r above 0.75",
            published=_PUBLISHED.get(sae_out),
            values=[100 * share_well_predicted(analysis.features) for analysis in analyses],
            above=50,
            differences=differences(_PUBLISHED),
            note="The study has 32, 65 and 45 for its three models, counting padding, which is left out here.",
        ),
        Claim(
            label="L4",
            statement="Interactions are sparse",
            measure="the top 100 pairs' share of the squared interactions ÷ chance; median of the strongest features",
            values=map(_sparsity, analyses),
            above=2,
            differences=differences([_NEGATION]),
            note="The study judges by eye; this measure and its threshold are jaxbil's. It needs an input SAE.",
        ),
        Claim(
            label="L5",
            statement="The low rank holds across models",
            measure="r at rank 2, by model",
            note="Set several runs side by side with `jaxbil compare`.",
        ),
    ]


def _and_gates(analysis: CircuitAnalysis) -> int:
    strongest = analysis.features.nlargest(2, "strength")
    return int((strongest["and_score"] > 0).sum())


def _sparsity(analysis: CircuitAnalysis) -> float:
    if analysis.strongest is None:
        return math.nan
    return float((analysis.strongest["share"] / analysis.strongest["chance_share"]).median())
