"""The claims of the study's section 5."""

import functools
from collections.abc import Sequence

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.transfer.similarity import SIMILAR

_LETTERS = {"O": 99.60, "I": 87.08, "Z": 88.75, "S": 87.38}


def judge(
    table: pd.DataFrame, tables: dict[str, pd.DataFrame], protocol: Sequence[str], subsets: Sequence[str]
) -> list[Claim]:
    """`subsets` are the differences that only the claims about EMNIST have."""
    claim, on_usps = (functools.partial(Claim, differences=tuple(found)) for found in ([*protocol, *subsets], protocol))
    main, plain, digits = (
        table[(table["source"] == source) & (table["regime"] == regime)].set_index("seed")
        for source, regime in (("main", "full"), ("main", "none"), ("digits", "full"))
    )
    exact, published, cosine = (
        tables["tests"][tables["tests"]["measure"] == m] for m in ("exact", "published", "cosine")
    )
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
        on_usps(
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
            values=published.filter(like="rank_").mean(axis=1),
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
