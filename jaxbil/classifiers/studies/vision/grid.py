"""The settings of a vision run: their names, and which of them its page shows and leads with.

A setting is a regime at one value of each axis, so its models differ only in their seeds.
"""

import pandas as pd

from jaxbil.classifiers.studies.config import AXES

_DIGITS = 6  # of a score, beyond which float32 would break a tie
MOST_PICTURED = 8  # settings, unless there are more regimes. A figure has no more colours


def varied_axes(table: pd.DataFrame) -> list[str]:
    """Those that have several values within some regime."""
    regimes = len(set(table["regime"]))
    return [key for key in AXES if key in table and len(set(zip(table["regime"], table[key], strict=True))) > regimes]


def by_setting(table: pd.DataFrame) -> pd.DataFrame:
    """The table with each setting as a regime of its own, named by the values that set it apart.

    >>> by_setting(pd.DataFrame({"regime": ["wd", "wd", "none"], "width": [8, 16, 8]}))["regime"].tolist()
    ['wd, width 8', 'wd, width 16', 'none']
    """
    names = table["regime"].copy()
    for regime, rows in table.groupby("regime") if varied_axes(table) else ():
        if keys := varied_axes(rows):
            start = [str(regime)] * (table["regime"].nunique() > 1)
            names[rows.index] = [
                ", ".join([*start, *(f"{in_words(key)} {value:.12g}" for key, value in values.items())])
                for values in rows[keys].to_dict("records")
            ]
    return table.assign(regime=names)


def in_words(key: str) -> str:
    return key.replace("_", " ")


def validation_column(table: pd.DataFrame) -> str | None:
    return next((column for column in table if column.startswith("validation_")), None)


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """The first finished model of each setting, ending with the setting that is best on the validation split.

    One in which a seed diverged ranks below all others. Without such a split, they keep their order.
    """
    settings = by_setting(table)["regime"]
    firsts = table.loc[settings[~table["diverged"]].drop_duplicates().index]
    if (column := validation_column(table)) is None:
        return firsts
    standing = pd.DataFrame({"is_whole": ~table["diverged"], "score": table[column]}).groupby(settings)
    means = (
        standing.transform("mean")
        .round(_DIGITS)
        .loc[firsts.index]
        .sort_values(["is_whole", "score"], na_position="first")
    )
    return firsts.loc[means.index]


def pictured_models(table: pd.DataFrame) -> list[int]:
    """The `ranked` models that the page draws: each regime's best, and the best of the rest. The last one leads."""
    models = ranked(table)
    bests = models.drop_duplicates("regime", keep="last").index
    others = models.index.drop(bests)[::-1][: max(0, MOST_PICTURED - len(bests))]
    return [index for index in models.index if index in bests or index in others]
