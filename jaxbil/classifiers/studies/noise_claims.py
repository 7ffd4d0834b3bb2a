"""The claims of the reproduction study's Figures 3 and 7."""

import pandas as pd

from jaxbil.classifiers.studies.vision.claims import ACCURACY, RANK
from jaxbil.study.claims import Claim, Protocol, finished_seeds


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    table = protocol.select(table)
    ends = (table["noise"].min(), table["noise"].max())
    rows = finished_seeds(table[table["noise"].isin(ends)])
    least, most = (rows[rows["noise"] == level].set_index("seed") for level in ends)
    return [
        protocol.claim(
            rows,
            label="Fig. 3",
            statement="Noise spreads the weight over more eigenvectors",
            measure="effective rank, most noise ÷ least, embedding basis",
            control="the least noise",
            published=RANK["noise"] / RANK["none"],
            values=most["effective_rank_embed"] / least["effective_rank_embed"],
            above=1,
        ),
        protocol.claim(
            rows,
            label="Fig. 3",
            statement="Noise improves accuracy",
            measure="accuracy, most noise minus least, in points",
            control="the least noise",
            published=ACCURACY["noise"] - ACCURACY["none"],
            values=100 * (most["accuracy"] - least["accuracy"]),
            above=0,
        ),
        protocol.claim(
            rows,
            label="Fig. 7",
            statement="Noise makes the top eigenvectors smoother",
            measure="roughness, most noise ÷ least",
            control="the least noise",
            values=most["roughness"] / least["roughness"],
            below=1,
            note="The reproduction study judges by eye; this measure is jaxbil's.",
        ),
    ]
