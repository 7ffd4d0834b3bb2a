"""The claim of the reproduction study's Figure 10, for each regime."""

import pandas as pd

from jaxbil.study.claims import Claim, Protocol

REGIMES = {"noise": "with noise", "none": "with no regularisation, on rare edge pixels"}


def judge(table: pd.DataFrame, effects: pd.DataFrame, protocol: Protocol) -> list[Claim]:
    """`effects` has no rows for a model that diverged."""
    effects = protocol.select(effects, {"strengths": "strength"})
    strongest = effects[(effects["strength"] == effects["strength"].max()) & (effects["method"] == "study")]
    accuracy = strongest.pivot(index=["regime", "seed"], columns="mask", values="accuracy")
    gaps = (100 * (accuracy["random"] - accuracy["weights"])).reset_index(name="gap")
    return [
        protocol.claim(
            table[table["regime"] == regime],
            label="V6",
            statement=f"Masks from the weights hurt more than random ones: {about}",
            measure="accuracy under random masks minus under ours, in points, at the greatest strength",
            values=gaps.loc[gaps["regime"] == regime, "gap"],
            control="the same masks with their pixels shuffled",
            above=0,
        )
        for regime, about in REGIMES.items()
    ]
