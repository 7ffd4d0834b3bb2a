"""The claims of the study's section 6."""

import functools
from typing import Any

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.cp.config import CPConfig

# Table 13: accuracy in per cent and effective rank, by variant and rank.
PUBLISHED = {
    "fixed": {32: (90.63, 3.42), 64: (91.05, 3.45), 128: (91.48, 3.65), 256: (91.89, 3.74)},
    "lambda": {32: (92.67, 9.07), 64: (93.04, 11.57), 128: (93.34, 14.92), 256: (93.80, 17.50)},
    "gated": {32: (92.72, 8.76), 64: (93.05, 11.69), 128: (93.31, 14.83), 256: (93.79, 17.35)},
}


def judge(table: pd.DataFrame, config: CPConfig, differences: tuple[str, ...]) -> list[Claim]:
    claim, rank, claims = functools.partial(Claim, differences=differences), max(config.ranks), []
    widest = table[table["rank"].eq(rank) & table["variant"].ne("dense")]
    for variant, rows in widest.groupby("variant", sort=False):
        if rank in PUBLISHED[variant]:
            accuracy, by_seed = PUBLISHED[variant][rank][0], rows.groupby("seed")["accuracy"].mean()
            about: dict[str, Any] = {
                "statement": f"Accuracy of {variant} CP at rank {rank}",
                "measure": "test accuracy, %",
            }
            claims.append(
                claim(
                    label="Table 13",
                    **about,
                    published=accuracy,
                    values=100 * by_seed,
                    above=round(accuracy - 2, 2),
                    below=round(accuracy + 2, 2),
                )
            )
    dense = table[table["variant"] == "dense"].groupby("seed")["localisation_eigenvectors"].max()
    fixed = table[table["variant"] == "fixed"]
    return [
        *claims,
        claim(
            label="§6.2",
            statement="Fixed CP stays at a low effective rank, whatever its capacity",
            measure="highest effective rank over the ranks, input basis",
            published=3.74,
            values=fixed.groupby("seed")["effective_rank_input"].max(),
            below=5,
            note="The threshold is jaxbil's.",
        ),
        claim(
            label="§6.3",
            statement="CP factors are more localised than dense eigenvectors",
            measure=f"localisation of the factors at rank {rank} minus that of the best dense model's eigenvectors",
            values=widest.groupby("seed")["localisation_factors"].mean() - dense,
            above=0,
            note="The study judges by eye; this measure is jaxbil's.",
        ),
    ]
