"""The claims of the study's section 5."""

import dataclasses
import functools
from collections.abc import Sequence

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.protocol import Protocol, finished_seeds
from jaxbil.experiments.transfer.similarity import SIMILAR, rank_column

_LETTERS = {"O": 99.60, "I": 87.08, "Z": 88.75, "S": 87.38}


def judge(table: pd.DataFrame, tests: pd.DataFrame, protocol: Protocol, subsets: Sequence[str]) -> list[Claim]:
    """`subsets` are the differences that only the claims about EMNIST have."""
    rows = finished_seeds(table)
    with_subsets = dataclasses.replace(protocol, other_differences=(*protocol.other_differences, *subsets))
    claim = functools.partial(with_subsets.claim, rows)

    def models(source: str, regime: str) -> pd.DataFrame:
        return rows[(rows["source"] == source) & (rows["regime"] == regime)].set_index("seed")

    def tests_of(measure: str) -> pd.DataFrame:
        return tests[(tests["measure"] == measure) & tests["seed"].isin(rows["seed"])]

    main = models("main", "full")
    plain = models("main", "none")
    digits = models("digits", "full")
    exact = tests_of("exact")
    published = tests_of("published")
    cosine = tests_of("cosine")
    return [
        *(
            claim(
                label="Table 7",
                statement=f"{way} transfers",
                measure="accuracy, %",
                published=value,
                values=100 * ours,
                above=round(value - 2, 2),
            )
            for way, value, ours in (
                ("MNIST to EMNIST", 97.53, main["on_digits"]),
                ("EMNIST to MNIST", 97.91, digits["on_main"]),
            )
        ),
        protocol.claim(
            rows,
            label="Table 8",
            statement="Regularisation improves transfer to USPS",
            measure="accuracy, regularised minus not, in points",
            published=72.33 - 53.42,
            values=100 * (main["on_usps"] - plain["on_usps"]),
            above=0,
        ),
        *(
            claim(
                label="Table 9",
                statement=f"{letter} is most often classed as {digit}",
                measure="% of its images",
                published=_LETTERS[letter],
                values=100 * main[f"{letter}_as_{digit}"],
                above=50,
                note="A majority is enough to be the commonest answer.",
            )
            for digit, letter in SIMILAR
        ),
        claim(
            label="§5.2",
            statement="QFS separates similar from dissimilar pairs",
            measure="similar minus dissimilar, computed as published",
            published=0.40 + 0.06,
            values=published["similar"] - published["dissimilar"],
            above=0,
        ),
        claim(
            label="§5.2",
            statement="The same holds for Eq. 6 itself",
            measure="similar minus dissimilar, exact QFS",
            values=exact["similar"] - exact["dissimilar"],
            above=0,
        ),
        claim(
            label="Table 10",
            statement="The expected letter ranks near the top of 26",
            measure="mean rank, computed as published",
            published=1.25,
            values=published[list(map(rank_column, SIMILAR))].mean(axis=1),
            below=3,
            note="Chance is 13.5; the threshold is jaxbil's.",
        ),
        claim(
            label="Fig. 20",
            statement="Cosine similarity fails to separate them",
            measure="permutation p-value of the cosine baseline",
            values=cosine["p_permutation"],
            above=0.05,
            note="The study compares only 0-O with 0-X.",
        ),
    ]
