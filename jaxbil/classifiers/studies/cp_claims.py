"""The claims of the reproduction study's section 6."""

import pandas as pd

from jaxbil.classifiers.studies.vision.claims import RANK
from jaxbil.study.claims import Claim, Protocol, finished_seeds

# Table 13: accuracy in per cent and effective rank, by variant and rank.
PUBLISHED = {
    "fixed": {32: (90.63, 3.42), 64: (91.05, 3.45), 128: (91.48, 3.65), 256: (91.89, 3.74)},
    "lambda": {32: (92.67, 9.07), 64: (93.04, 11.57), 128: (93.34, 14.92), 256: (93.80, 17.50)},
    "gated": {32: (92.72, 8.76), 64: (93.05, 11.69), 128: (93.31, 14.83), 256: (93.79, 17.35)},
}


def judge(table: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    dense = protocol.without("penalty", "noise", "weight_decay").select(
        table[table["variant"] == "dense"], {"dense": "weight_decay"}
    )
    factored = protocol.select(table[table["variant"] != "dense"], {"ranks": "rank"})
    rank = factored["rank"].max()
    widest = factored[factored["rank"] == rank]
    # An accuracy is of one variant and rank, so it needs no others.
    published_rank = factored["rank"].where(factored["rank"].isin(PUBLISHED["fixed"])).max()
    accuracies = [
        _accuracy(
            finished_seeds(rows),
            dense,
            str(variant),
            int(published_rank),
            protocol.without("variants", "ranks", "dense"),
        )
        for variant, rows in factored[factored["rank"] == published_rank].groupby("variant", sort=False)
    ]
    fixed = finished_seeds(factored[factored["variant"] == "fixed"])
    others = finished_seeds(factored[factored["variant"] != "fixed"])
    both = finished_seeds(pd.concat([dense, widest]))
    factors = both[both["variant"] != "dense"].groupby("seed")["localisation_factors"].mean()
    eigenvectors = both[both["variant"] == "dense"].groupby("seed")["localisation_eigenvectors"].max()
    return [
        *accuracies,
        protocol.without("variants", "dense").claim(
            fixed,
            label="§6.2",
            statement="Fixed CP stays at a low effective rank, whatever its capacity",
            measure="highest effective rank over the ranks, input basis",
            published=3.74,
            values=fixed.groupby("seed")["effective_rank_input"].max(),
            control="the other CP variants",
            control_values=others.groupby("seed")["effective_rank_input"].max(),
            below=5,
            note="The threshold is jaxbil's.",
        ),
        _rank_against_dense(widest[widest["variant"] != "fixed"], dense, protocol),
        protocol.claim(
            both,
            label="§6.3",
            statement="CP factors are more localised than dense eigenvectors",
            measure=f"localisation of the factors at rank {rank} minus that of the best dense model's eigenvectors",
            values=factors - eigenvectors,
            control="the dense models' eigenvectors",
            above=0,
            note="The reproduction study judges by eye; this measure is jaxbil's.",
        ),
    ]


def _accuracy(rows: pd.DataFrame, dense: pd.DataFrame, variant: str, rank: int, protocol: Protocol) -> Claim:
    published, _ = PUBLISHED[variant][rank]
    return protocol.claim(
        rows,
        label="Table 13",
        statement=f"Accuracy of {variant} CP at rank {rank}",
        measure="test accuracy, %",
        published=published,
        values=100 * rows.groupby("seed")["accuracy"].mean(),
        control="dense models",
        control_values=100 * dense["accuracy"],
        above=round(published - 2, 2),
        below=round(published + 2, 2),
    )


def _rank_against_dense(scaled: pd.DataFrame, dense: pd.DataFrame, protocol: Protocol) -> Claim:
    """`scaled` are the lambda and gated models with the most factors."""
    decayed = dense[(dense["weight_decay"] > 0) & (dense["weight_decay"] == dense["weight_decay"].max())]
    rows = finished_seeds(pd.concat([scaled, decayed]))
    is_dense = rows["variant"] == "dense"
    cp_ranks = rows[~is_dense].groupby("seed")["effective_rank_input"].mean()
    dense_ranks = rows[is_dense].groupby("seed")["effective_rank_input"].mean()
    _, published = PUBLISHED["lambda"][256]
    return protocol.claim(
        rows,
        label="§6.2",
        statement="Lambda and gated CP have nearly as low a rank as dense models with weight decay",
        measure="effective rank with the most factors ÷ the dense model's, input basis",
        published=published / RANK["wd"],
        values=cp_ranks / dense_ranks,
        control="dense models with weight decay",
        below=1.5,
        note="The published dense rank is in the embedding basis, where ranks are higher. The threshold is jaxbil's.",
    )
