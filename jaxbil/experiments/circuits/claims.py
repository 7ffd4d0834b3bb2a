"""The language claims of the study's Table 1."""

from collections.abc import Sequence

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.circuits.analyse import Analysis

# Table 3's per cent of features above 0.75, by output SAE.
_PUBLISHED = {
    "tdooms/ts-medium-scope/4-mlp-out-x4-k30": 32.3,
    "tdooms/fw-small-scope/8-mlp-out-x4-k30": 64.5,
    "tdooms/fw-medium-scope/10-mlp-out-x8-k30": 44.5,
}
_STRONGEST = 8
_NEGATION = "tdooms/fw-medium-scope/7-mlp-out-x8-k30"


def judge(analyses: Sequence[Analysis], sae_out: str = "") -> list[Claim]:
    """An analysis per seed. Only the SAEs that the study used make a claim comparable."""
    other = ("the model and SAEs are not those of the study",)
    strongest = [a.tables["features"].nlargest(2, "strength") for a in analyses]
    leading = [a.tables["leading"].merge(a.tables["features"]).nlargest(_STRONGEST, "strength") for a in analyses]
    return [
        Claim(
            label="L1",
            statement="SAE features are interpretable",
            measure="judged by eye",
            note="Read their contexts in the browser below.",
        ),
        Claim(
            label="L2",
            statement="The strongest circuits are AND gates",
            measure="how many of the two strongest features have top eigenvalues of opposite sign",
            published=2,
            values=[(top["and_score"] > 0).sum() for top in strongest],
            above=1.5,
            differences=() if sae_out == _NEGATION else other,
        ),
        Claim(
            label="L3",
            statement="Most features are well described at rank 2",
            measure="% of features with r above 0.75",
            published=_PUBLISHED.get(sae_out),
            values=[100 * a.row["share_above_0.75"] for a in analyses],
            above=50,
            differences=() if sae_out in _PUBLISHED else other,
            note="The study has 32, 65 and 45 for its three models, counting padding, which is left out here.",
        ),
        Claim(
            label="L4",
            statement="Interactions are sparse",
            measure="the top 100 pairs' share of the squared interactions ÷ chance; median of the strongest features",
            values=[(rows["share"] / rows["chance_share"]).median() for rows in leading],
            above=2,
            differences=() if sae_out == _NEGATION else other,
            note="The study judges by eye; this measure and its threshold are jaxbil's. It needs an input SAE.",
        ),
        Claim(
            label="L5",
            statement="The low rank holds across models",
            measure="r at rank 2, by model",
            note="Set several runs side by side with `jaxbil compare`.",
        ),
    ]
