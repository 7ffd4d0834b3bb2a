"""The claims of the study's Figures 8 and 9."""

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.protocol import Protocol, finished_seeds

_WITH_DECAY = ["wd", "full"]
_WITHOUT_DECAY = ["none", "noise"]


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    full = finished_seeds(table[table["regime"] == "full"])
    rows = finished_seeds(table[table["regime"].isin(_WITH_DECAY + _WITHOUT_DECAY)])
    ranks = rows.pivot(index="seed", columns="regime", values="effective_rank_embed")
    with_decay = ranks.reindex(columns=_WITH_DECAY).min(axis=1)
    without_decay = ranks.reindex(columns=_WITHOUT_DECAY).min(axis=1)
    return [
        protocol.claim(
            full,
            label="Fig. 8",
            statement="The top eigenvector resembles the target",
            measure="|cos| of the top positive eigenvector and the target, full, input basis",
            values=full["target_cosine"],
            above=0.5,
            note="The study judges by eye; the threshold is jaxbil's.",
        ),
        protocol.claim(
            rows,
            label="Fig. 9",
            statement="Weight decay gives the sharpest spectrum",
            measure="lowest effective rank with weight decay ÷ lowest without, embedding basis",
            values=with_decay / without_decay,
            below=1,
        ),
    ]
