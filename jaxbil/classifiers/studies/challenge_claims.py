"""The claims of the reproduction study's Figures 8 and 9."""

import dataclasses

import pandas as pd

from jaxbil.study.claims import Claim, Protocol, finished_seeds

_WITH_DECAY = ["wd", "full"]
_WITHOUT_DECAY = ["none", "noise"]


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    rows = finished_seeds(table[table["regime"].isin(_WITH_DECAY + _WITHOUT_DECAY)])
    ranks = rows.pivot(index="seed", columns="regime", values="effective_rank_embed")
    with_decay = ranks.reindex(columns=_WITH_DECAY).min(axis=1)
    without_decay = ranks.reindex(columns=_WITHOUT_DECAY).min(axis=1)
    return [
        _resemblance(table, protocol),
        protocol.claim(
            rows,
            label="Fig. 9",
            statement="Weight decay gives the sharpest spectrum",
            measure="lowest effective rank with weight decay ÷ lowest without, embedding basis",
            values=with_decay / without_decay,
            control="models without weight decay",
            below=1,
        ),
    ]


def _resemblance(table: pd.DataFrame, protocol: Protocol) -> Claim:
    """The eigenvectors of a model that has not learnt the task say nothing about how it is solved."""
    full = finished_seeds(table[table["regime"] == "full"])
    learnt = full[full["accuracy"] > full["majority"]]
    note = "The reproduction study judges by eye; the threshold is jaxbil's."
    if len(learnt) < len(full):
        note += (
            f" Left out: {len(full) - len(learnt)} of {len(full)} models, which do no better on clean images than the "
            "commoner answer. See challenge.py:unclamped."
        )
    only_full = dataclasses.replace(protocol, paper=protocol.paper.replace(regimes=["full"]))
    return only_full.claim(
        learnt,
        label="Fig. 8",
        statement="The top eigenvector resembles the target",
        measure="|cos| of the top positive eigenvector and the target, full, input basis",
        values=learnt["target_cosine"],
        control="test images unlike the target",
        control_values=learnt["target_cosine_control"],
        above=0.5,
        note=note,
    )
