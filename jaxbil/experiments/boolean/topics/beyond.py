"""Experiments that the paper does not have."""

from jaxbil.experiments.boolean.topics.parts import Plot, Topic

TOPICS = {
    "recovery": Topic(
        "The formula back from the net",
        {},
        ["exact", "clauses_found", "exact_from_codes", "clauses_found_from_codes", "agreement"],
        [],
        [
            Plot("Formulas recovered exactly", "clauses", ["exact", "exact_from_codes"], "family"),
            Plot("Clauses found", "clauses", ["clauses_found", "clauses_found_from_codes"], "family"),
        ],
        recovers=True,
    ),
    "bilinear": Topic(
        "Pairs from bilinear nets and from ReLU nets",
        {"family": "pairs", "model": ("bilinear", "relu"), "hidden": 16, "examples": 10_000, "seeds": range(100)},
        ["exact", "all_paired", "exact_from_codes"],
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
