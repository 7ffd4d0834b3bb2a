"""The claims of the reproduction study's Figure 2."""

import functools

import pandas as pd

from jaxbil.classifiers.studies.vision.measure import ACCURACY_WHEN_TRUNCATED, ACCURACY_WITH_TOO_FEW, KEPT, TOO_FEW
from jaxbil.study.claims import Claim, Protocol, finished_seeds

_PAIR = ["first_seed", "second_seed"]


def judge(table: pd.DataFrame, similarity: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    table = protocol.select(table)
    rows = finished_seeds(table)
    similarity = similarity[similarity[_PAIR].isin(set(rows["seed"])).all(axis=1)]
    small = similarity[similarity["width"] == table["width"].min()]
    large = similarity[similarity["width"] == table["width"].max()]
    first_pictures = large[large["rank"] == 1].groupby(_PAIR)

    def points_lost(column: str) -> pd.Series:
        return (100 * (rows["accuracy"] - rows[column])).groupby(rows["seed"]).max()

    claim = functools.partial(protocol.claim, rows, note="The reproduction study plots it; the threshold is jaxbil's.")
    return [
        claim(
            label="Fig. 2a",
            statement="Seeds learn the same top eigenvectors",
            measure="|cos| of the first pixel pictures at the largest width, by pair of seeds",
            values=first_pictures["cosine"].mean(),
            control="the pictures of another class",
            control_values=first_pictures["cosine_control"].mean(),
            pooled=True,
            above=0.8,
        ),
        claim(
            label="Fig. 2a",
            statement="Larger models agree more",
            measure=f"mean |cos| over the top {KEPT}, largest width minus smallest, by pair of seeds",
            values=large.groupby(_PAIR)["cosine"].mean() - small.groupby(_PAIR)["cosine"].mean(),
            pooled=True,
            control="the smallest width",
            above=0,
        ),
        claim(
            label="Fig. 2b",
            statement=f"{KEPT} eigenvectors a class keep nearly the full accuracy at every size",
            measure="points of accuracy lost, at the worst width",
            values=points_lost(ACCURACY_WHEN_TRUNCATED),
            control=f"{TOO_FEW} eigenvectors a class",
            control_values=points_lost(ACCURACY_WITH_TOO_FEW),
            below=0.3,
        ),
    ]
