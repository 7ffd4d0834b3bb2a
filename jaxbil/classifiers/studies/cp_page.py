"""The CP study's report."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxbil.classifiers.studies.cp import PICTURED, PUBLISHED, CPRecord
from jaxbil.classifiers.studies.images_page import baseline, by_group, image_page, means_by
from jaxbil.report.drawing import Figure, colour, gallery, tidy
from jaxbil.report.page import Chooser, Element, Page, Picture, Section, Table
from jaxbil.study.runs import Runs

_SETTINGS = {"variant": "Variant", "rank": "R", "penalty": "Penalty", "noise": "Noise", "weight_decay": "Decay"}
_MARKERS = "os^DvP*X<>ph"


def make_page(runs: Runs) -> Page:
    table = runs.table
    config = runs.config
    record = runs.record(CPRecord)
    steps = "one step on all the data" if config["full_batch"] else f"in batches of {config['batch_size']}"
    about = (
        f"An epoch of a CP model is {steps}. Every rank here is in the input basis, and of the function that the "
        "model computes. The published CP ranks skip the normalisation of lambda and gated factors, and its dense "
        "ranks are in the embedding basis."
    )
    caption = (
        "Means over seeds. The line joins the models that no other beats in both. With no penalty, lambda and gated "
        "models learn the same function, so their points coincide."
    )
    local = {"localisation_eigenvectors": "Eigenvectors", "localisation_factors": "Factors"}
    sections = [
        Section(
            "Accuracy and rank",
            about,
            [Picture("pareto", _pareto(table), caption), Table(summary(runs))],
        ),
        Section(
            "Factors and eigenvectors",
            f"Localisation is the share of a picture's squared weight in its fullest window a third as wide as the "
            f"image, averaged over each class's top {PICTURED}. A pattern spread evenly scores about 0.1.",
            [_galleries(runs, record), Table(by_group(table, _varied(table), local))],
        ),
    ]
    if record.fits is not None:
        fits = by_group(
            record.fits,
            {"rank": "R"},
            {"error": "Relative error", "accuracy": "Accuracy, %", "localisation": "Localisation of the factors"},
        )
        about = "Fits, with no data, to the dense model of strongest weight decay. The last row is that model."
        sections.append(Section("CP from the weights alone", about, [Table(fits)]))
    return image_page(runs, "CP models", _opening(runs), sections)


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "validation_accuracy": "Validation, %",
        "accuracy": "Accuracy, %",
        "effective_rank_input": "Rank (input)",
        "active_factors": "Active factors",
    }
    table = by_group(runs.table, _varied(runs.table), measures)
    if runs.results["data"]["recognised_as"] != "mnist":
        return table
    published = (
        PUBLISHED.get(variant, {}).get(rank) for variant, rank in zip(table["Variant"], table["R"], strict=True)
    )
    return table.assign(
        **{"Published: %, rank": ["" if pair is None else f"{pair[0]:.2f}, {pair[1]:.2f}" for pair in published]}
    )


def _opening(runs: Runs) -> list[str]:
    table = runs.table
    score, split = ("validation_accuracy", "validation") if "validation_accuracy" in table else ("accuracy", "test")
    means = means_by(table, list(_SETTINGS)).reset_index().sort_values(score, ascending=False, kind="stable")
    is_dense = means["variant"] == "dense"
    scores = [
        f"The most accurate {kind} model ({_settings(best, table)}) gets {best['accuracy']:.1%} of the test images "
        f"right, at an effective rank of {best['effective_rank_input']:.1f}."
        for kind, rows in (("CP", means[~is_dense]), ("dense", means[is_dense]))
        for _, best in rows.head(1).iterrows()
    ]
    sentences = [f"{' '.join(scores)} For comparison, {baseline(runs.results['data'])}."]
    if means.groupby(is_dense).size().max() > 1:
        sentences[0] += f" The settings were picked on the {split} images{', which flatters them' * (split == 'test')}."
    for _, row in table[table["chosen"]].iterrows() if "chosen" in table else ():
        sentences.append(
            f"The validation split chooses the model with {_settings(row, table)} and seed {row['seed']}, whose test "
            f"accuracy is {row['accuracy']:.2%}."
        )
    return sentences


def _settings(row: pd.Series, table: pd.DataFrame) -> str:
    """What tells this row's model from the others."""
    if row["variant"] == "dense":
        return f"width {row['rank']}, weight decay {row['weight_decay']:g}"
    factored = table[table["variant"] != "dense"]
    keys = [key for key in _varied(factored) if key not in ("variant", "rank")]
    others = [f"{key.replace('_', ' ')} {row[key]:g}" for key in keys]
    return ", ".join([f"variant {row['variant']}", f"{row['rank']} factors", *others])


def _varied(table: pd.DataFrame) -> dict[str, str]:
    return {key: name for key, name in _SETTINGS.items() if key in ("variant", "rank") or table[key].nunique() > 1}


def _pareto(table: pd.DataFrame) -> Figure:
    """A legend names the points, which often lie too close together for labels."""
    means = means_by(table, list(_SETTINGS)).reset_index().dropna(subset="effective_rank_input")
    means["accuracy"] *= 100
    means["size"] = [
        f"decay {row.weight_decay:g}" if row.variant == "dense" else f"R = {row.rank}" for row in means.itertuples()
    ]
    shades = {variant: colour(index) for index, variant in enumerate(means["variant"].unique())}
    markers = dict(zip(means["size"].unique(), itertools.cycle(_MARKERS)))
    figure = Figure(7.5, 4)
    axes = figure.subplots()
    for (variant, size), rows in means.groupby(["variant", "size"], sort=False):
        ranks = rows["effective_rank_input"]
        axes.scatter(ranks, rows["accuracy"], color=shades[variant], marker=markers[size], alpha=0.8, zorder=3)
    ordered = means.sort_values("effective_rank_input")
    front = ordered[ordered["accuracy"] >= ordered["accuracy"].cummax()]
    axes.step(front["effective_rank_input"], front["accuracy"], where="post", color="grey", linewidth=1)
    tidy(axes, "The reproduction study's Figure 21", "Effective rank, input basis", "Test accuracy, %")
    patches = [Patch(color=shade) for shade in shades.values()]
    shapes = [Line2D([], [], color="grey", marker=marker, linestyle="") for marker in markers.values()]
    figure.legend([*patches, *shapes], [*shades, *markers], loc="outside right center", frameon=False, fontsize=9)
    return figure


def _galleries(runs: Runs, record: CPRecord) -> Chooser:
    data = runs.results["data"]
    names = [f"{row.variant}, rank {row.rank}" for row in runs.table.loc[record.pictured].itertuples()]
    rows = [
        *(f"eigenvector {n + 1}" for n in range(PICTURED)),
        *(f"factor {n // 2 + 1}, {('left', 'right')[n % 2]}" for n in range(4)),
    ]
    panels: dict[tuple[int, ...], list[Element]] = {}
    for place, name in enumerate(names):
        vectors = np.concatenate([record.eigenvectors[place], record.factors[place, :, :4]], axis=1).swapaxes(0, 1)
        sheet = gallery(vectors.reshape(len(rows), -1, *data["image_shape"]), rows, data["classes"])
        panels[(place,)] = [
            Picture(f"factors_{name}", sheet, "The reproduction study's Figure 22, in the input basis.")
        ]
    return Chooser({"Model": names}, panels)
