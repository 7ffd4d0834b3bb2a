"""What a page says of a run's settings: their table, which one leads and why, and a figure over two axes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from jaxbil.classifiers.studies.images_page import example_noun
from jaxbil.classifiers.studies.vision import grid
from jaxbil.report.drawing import MISSING, Figure, short_labels, verbatim
from jaxbil.report.page import Picture, Section, counted, number, spread
from jaxbil.study.runs import Runs

_MOST_WRITTEN = 10  # cells along an axis, up to which each shows its number
_LONGEST_REGIME = 16
_LEAST_RANGE = 20  # of the shades, in a measure's last digit, so that equal numbers look alike


class _Measure(NamedTuple):
    title: str
    scale: float
    digits: int

    def text(self, value: float) -> str:
        return number(self.scale * value, f".{self.digits}f") + "%" * (self.scale == 100)


_MEASURES = {
    "validation_accuracy": _Measure("Validation accuracy", 100, 1),
    "validation_r2": _Measure("Validation R²", 1, 3),
    "accuracy": _Measure("Test accuracy", 100, 1),
    "r2": _Measure("Test R²", 1, 3),
    "effective_rank_input": _Measure("Effective rank, input basis", 1, 1),
}


def summary(runs: Runs, scores: Callable[[pd.DataFrame], dict[str, str]]) -> pd.DataFrame:
    """A row per setting: mean ± standard deviation over the seeds that did not diverge."""
    keys = dict.fromkeys(["noise", "weight_decay", *grid.varied_axes(runs.table)])
    column = grid.validation_column(runs.table)

    def validation(rows: pd.DataFrame) -> dict[str, str]:
        if column is None:
            return {}
        _, scale, digits = _MEASURES[column]
        return {"Validation, %" if scale == 100 else "Validation R²": spread(scale * rows[column], max(2, digits))}

    return pd.DataFrame(
        {
            "Regime": rows["regime"].iloc[0],
            **{grid.in_words(key).capitalize(): f"{rows[key].iloc[0]:g}" for key in keys},
            "Seeds": np.sum(~rows["diverged"]),
            **validation(rows),
            **scores(rows),
        }
        for _, rows in runs.table.groupby(grid.by_setting(runs.table)["regime"], sort=False)
    )


def choice(runs: Runs) -> list[str]:
    """Why the page leads with its setting. Nothing where there is one, or only regimes of images."""
    table = grid.by_setting(runs.table)
    names = table.loc[grid.ranked(runs.table).index[::-1], "regime"].tolist()
    count = table["regime"].nunique()
    column = grid.validation_column(table)
    data = runs.results["data"]
    if count == 1 or not (column or "features" in data or grid.varied_axes(runs.table)):
        return []
    if column is None:
        return [
            f"This run has no validation split, so it chooses none of its {count} settings, and leads with the last, "
            f"“{names[0]}”. To have one chosen, train in another folder with --config.validation=0.1."
        ]
    measure = _MEASURES[column]
    noun = example_noun(data).removesuffix("s")
    means = table.groupby("regime")[column].mean()
    text = (
        f"Of {count} settings, “{names[0]}” is chosen, with a {measure.title.replace('V', 'v')} of "
        f"{measure.text(means[names[0]])} on {counted(data['validation_examples'], noun)} that no model was "
        "trained on."
    )
    if len(names) > 1 and abs(means[names[0]] - means[names[1]]) < 1e-6:
        text += f" It is tied with “{names[1]}”, and leads only because it is listed later."
    elif len(names) > 1:
        text += f" The next is “{names[1]}”, with {measure.text(means[names[1]])}."
    if table["diverged"].any():
        text += " A setting in which a seed diverged ranks below all others."
    return [f"{text} The test {example_noun(data)} had no part in the choice."]


def sections(runs: Runs) -> list[Section]:
    """None unless some axis varies."""
    axes = sorted(grid.varied_axes(runs.table), key=lambda key: -runs.table[key].nunique())
    if not axes:
        return []
    axes += ["regime"] * (runs.table["regime"].nunique() > 1)
    settings = grid.by_setting(runs.table)["regime"]
    measures = [column for column in _MEASURES if column in runs.table]
    means = runs.table[measures].groupby(settings).transform("mean")
    best_last = grid.ranked(runs.table).assign(**means)

    has_validation = grid.validation_column(runs.table) is not None
    caption = "Means over seeds." + " The frame marks the chosen setting." * has_validation
    if len(axes) > 2:
        others = " and ".join(map(grid.in_words, axes[2:]))
        caption += f" Each cell has the {others} that {'is best on validation' if has_validation else 'comes last'}."
    caption += " A cell with n/a has no model that finished." * bool(runs.table["diverged"].any())
    about = f"A setting is a regime at one value of each axis. The axes are: {', '.join(map(grid.in_words, axes))}."
    if len(best_last) > len(pictured := grid.pictured_models(runs.table)):
        about += f" The figures in the further sections show {len(pictured)} of its settings, and the tables all."
    figure = _figure(runs.table, best_last.drop_duplicates(axes[:2], keep="last"), axes[:2], measures, has_validation)
    return [Section("The grid", about, [Picture("grid", figure, caption)])]


def _figure(table: pd.DataFrame, cells: pd.DataFrame, keys: list[str], measures: list[str], framed: bool) -> Figure:
    """A panel for each measure, with the first key along x. `cells` has a row for each, and the chosen one last."""
    values = [list(table[key].unique()) if key == "regime" else sorted(table[key].unique()) for key in keys]
    x, *y = (cells[key].map(along.index).to_numpy() for key, along in zip(keys, values, strict=True))
    places = (y[0] if y else 0 * x, x)
    shape = (len(values[1]) if y else 1, len(values[0]))

    figure = Figure(10, 1.6 + 0.4 * min(shape[0], _MOST_WRITTEN))
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.06})[0]
    for panel, column in zip(panels, measures, strict=True):
        matrix = np.full(shape, np.nan)
        matrix[places] = cells[column]
        _draw_cells(panel, matrix, _MEASURES[column], "Purples" if "rank" in column else "Greens")
        panel.set_xticks(range(shape[1]), _tick_labels(values[0]), fontsize=8, rotation=90 * (shape[1] > 6))
        panel.set_xlabel(grid.in_words(keys[0]).capitalize())
        if framed:
            corner = (places[1][-1] - 0.5, places[0][-1] - 0.5)
            panel.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="#D55E00", linewidth=2.5, clip_on=False))
    panels[0].set_yticks(range(shape[0]) if y else [], _tick_labels(values[1]) if y else [], fontsize=8)
    panels[0].set_ylabel(grid.in_words(keys[1]).capitalize() if y else "")
    return figure


def _draw_cells(panel: Axes, matrix: np.ndarray, measure: _Measure, shades: str) -> None:
    panel.set(title=measure.title, facecolor=MISSING)
    panel.spines[:].set_visible(False)
    shown = measure.scale * matrix
    highest = np.nanmax(shown)
    lowest = min(np.nanmin(shown), highest - _LEAST_RANGE * 10.0**-measure.digits)
    image = panel.imshow(shown, shades, vmin=lowest, origin="lower", aspect="auto", interpolation="nearest")
    if max(matrix.shape) > _MOST_WRITTEN:
        panel.figure.colorbar(image, ax=panel)
        return
    for (row, column), value in np.ndenumerate(matrix):
        is_dark = shown[row, column] - lowest > 0.6 * (highest - lowest)
        style = {"color": "white" if is_dark else "black", "fontsize": min(9, 48 / matrix.shape[1])}
        panel.text(column, row, measure.text(value) if np.isfinite(value) else "n/a", style, ha="center", va="center")


def _tick_labels(values: list) -> list[str]:
    if isinstance(values[0], str):
        return list(map(verbatim, short_labels(values, _LONGEST_REGIME)))
    return [f"{value:g}" for value in values]
