"""The Boolean experiments: for each its protocol, its claims and its figures."""

from jaxbil.boolean.study.topics import four_literals, two_literals
from jaxbil.boolean.study.topics.topic import Plot, Topic

_EXACT = ["exact", "exact_from_weights", "exact_from_codes"]
_CLAUSES_FOUND = ["clauses_found", "clauses_found_from_weights", "clauses_found_from_codes"]

TOPICS = {
    **two_literals.TOPICS,
    **four_literals.TOPICS,
    # The rest are not in the paper, so they have no claims.
    "recovery": Topic(
        "The formula back from the net",
        {},
        [*_EXACT, *_CLAUSES_FOUND, "agreement"],
        [],
        [
            Plot("Formulas recovered exactly", "clauses", _EXACT, "family"),
            Plot("Clauses found", "clauses", _CLAUSES_FOUND, "family"),
        ],
        recovers=True,
    ),
    "bilinear": Topic(
        "Pairs from bilinear nets and from ReLU nets",
        {"family": "pairs", "model": ("bilinear", "relu"), "hidden": 16, "examples": 10_000, "seeds": range(100)},
        [*_EXACT, "all_paired"],
        [],
        recovers=True,
    ),
    "cascade": Topic(
        "Cascading disentanglement",
        {"family": "two_level", "model": "deep", "seeds": range(20)},
        ["features_found", "variables_grouped", "features_by_chance", "cascade_accuracy"],
        [],
    ),
}
