"""The claims of the reproduction study's section 5."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxbil.classifiers.studies.transfer import DISSIMILAR, SIMILAR, rank_column
from jaxbil.study.claims import Claim, Protocol, finished_seeds

_LETTERS = {"O": 99.60, "I": 87.08, "Z": 88.75, "S": 87.38}
_CLEAR_GAP = 0.2


def judge(
    table: pd.DataFrame,
    tests: pd.DataFrame,
    protocol: Protocol,
    unofficial: Mapping[str, str],
    majorities: Mapping[str, float],
) -> list[Claim]:
    """The last two are by data set: how it differs from the official one, and its commonest class's share."""
    rows = finished_seeds(table)

    def claim(about: str, **fields: Any) -> Claim:
        """Beside the main data set, a claim depends only on the one that it is `about`."""
        differences = list(protocol.other_differences)
        if about in unofficial:
            differences.append(unofficial[about])
        return dataclasses.replace(protocol, other_differences=differences).claim(rows, **fields)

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
                "digits",
                label="Table 7",
                statement=f"{way} transfers",
                measure="accuracy, %",
                published=value,
                values=100 * trained[f"on_{tested}"],
                control="always answering the commonest class",
                control_values=[100 * majorities[tested]],
                above=round(value - 2, 2),
            )
            for way, value, trained, tested in (
                ("MNIST to EMNIST", 97.53, main, "digits"),
                ("EMNIST to MNIST", 97.91, digits, "main"),
            )
        ),
        claim(
            "usps",
            label="Table 8",
            statement="Regularisation improves transfer to USPS",
            measure="accuracy, regularised minus not, in points",
            published=72.33 - 53.42,
            values=100 * (main["on_usps"] - plain["on_usps"]),
            control="the same seed without regularisation, which is subtracted",
            above=0,
        ),
        *(
            claim(
                "letters",
                label="Table 9",
                statement=f"{letter} is most often classed as {digit}",
                measure="% of its images",
                published=_LETTERS[letter],
                values=100 * main[f"{letter}_as_{digit}"],
                control=f"the images of all other letters, classed as {digit}",
                control_values=100 * main[f"others_as_{digit}"],
                above=50,
                note="A majority is enough to be the commonest answer.",
            )
            for digit, letter in SIMILAR
        ),
        claim(
            "letters",
            label="§5.2",
            statement="QFS separates similar from dissimilar pairs",
            measure="similar minus dissimilar, computed as published",
            published=0.40 + 0.06,
            values=published["similar"] - published["dissimilar"],
            control="the same gap in the cosine baseline",
            control_values=cosine["similar"] - cosine["dissimilar"],
            above=_CLEAR_GAP,
            note="The threshold is jaxbil's: about half of the published gap.",
        ),
        claim(
            "letters",
            label="§5.2",
            statement="The same holds for Eq. 6 itself",
            measure="similar minus dissimilar, exact QFS",
            values=exact["similar"] - exact["dissimilar"],
            control="the same gap in the cosine baseline",
            control_values=cosine["similar"] - cosine["dissimilar"],
            above=_CLEAR_GAP,
            note="The threshold is jaxbil's: about half of the published gap.",
        ),
        claim(
            "letters",
            label="Table 10",
            statement="The expected letter ranks near the top of 26",
            measure="mean rank, computed as published",
            published=1.25,
            values=published[list(map(rank_column, SIMILAR))].mean(axis=1),
            control="the letters of the eight dissimilar pairs",
            control_values=published[list(map(rank_column, DISSIMILAR))].mean(axis=1),
            below=3,
            note="Chance is 13.5; the threshold is jaxbil's.",
        ),
        claim(
            "letters",
            label="Fig. 20",
            statement="Cosine similarity fails to separate them",
            measure="permutation p-value of the cosine baseline",
            values=cosine["p_permutation"],
            control="the same test of QFS as published, which should separate them",
            control_values=published["p_permutation"],
            above=0.05,
            note="The reproduction study compares only 0-O with 0-X.",
        ),
    ]
