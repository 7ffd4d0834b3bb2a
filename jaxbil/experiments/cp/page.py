"""The CP study's report."""

import numpy as np
import pandas as pd

from jaxbil.drawing import Figure, colour, gallery, legend, tidy
from jaxbil.experiments.cp.claims import PUBLISHED
from jaxbil.experiments.cp.measure import SHOWN, CPRecord
from jaxbil.experiments.images.page import by_group, image_page
from jaxbil.report.parts import Chooser, Page, Part, Picture, Section, Table
from jaxbil.runs import Runs

_SETTINGS = {"variant": "Variant", "rank": "R", "penalty": "Penalty", "noise": "Noise", "weight_decay": "Decay"}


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
    for row in table[table["chosen"]].itertuples() if "chosen" in table else ():
        about += (
            f" Chosen on the validation split: {row.variant}, rank {row.rank}, noise {row.noise:g}, weight decay "
            f"{row.weight_decay:g}, seed {row.seed}, with a test accuracy of {row.accuracy:.2%}."
        )
    local = {"localisation_eigenvectors": "Eigenvectors", "localisation_factors": "Factors"}
    sections = [
        Section(
            "Accuracy and rank",
            about,
            [
                Table(summary(runs)),
                Picture(
                    "pareto", _pareto(table), "Means over seeds. The line joins the models that no other beats in both."
                ),
            ],
        ),
        Section(
            "Factors and eigenvectors",
            f"Localisation is the share of a picture's squared weight in its fullest window a third as wide as the "
            f"image, averaged over each class's top {SHOWN}. A pattern spread evenly scores about 0.1.",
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
    return image_page(runs, "CP models", sections)


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "validation_accuracy": "Validation, %",
        "accuracy": "Accuracy, %",
        "effective_rank_input": "Rank (input)",
        "active_factors": "Active factors",
    }
    table = by_group(
        runs.table, _varied(runs.table), {key: name for key, name in measures.items() if key in runs.table}
    )
    if runs.results["data"]["recognised_as"] != "mnist":
        return table
    published = (
        PUBLISHED.get(variant, {}).get(rank) for variant, rank in zip(table["Variant"], table["R"], strict=True)
    )
    return table.assign(
        **{"Published: %, rank": ["" if pair is None else f"{pair[0]:.2f}, {pair[1]:.2f}" for pair in published]}
    )


def _varied(table: pd.DataFrame) -> dict[str, str]:
    return {key: name for key, name in _SETTINGS.items() if key in ("variant", "rank") or table[key].nunique() > 1}


def _pareto(table: pd.DataFrame) -> Figure:
    means = (
        table.groupby(list(_SETTINGS), sort=False, as_index=False)[["effective_rank_input", "accuracy"]].mean().dropna()
    )
    means = means.assign(accuracy=100 * means["accuracy"])
    figure = Figure(7.5, 4)
    axes = figure.subplots()
    for index, (variant, rows) in enumerate(means.groupby("variant", sort=False)):
        axes.scatter(rows["effective_rank_input"], rows["accuracy"], color=colour(index), label=variant, zorder=3)
        for row in rows.itertuples():
            text = f"decay {row.weight_decay:g}" if variant == "dense" else str(row.rank)
            axes.annotate(
                text,
                (row.effective_rank_input, row.accuracy),
                (4, 4 - 11 * (index % 2)),
                textcoords="offset points",
                fontsize=7,
                color=colour(index),
            )
    ordered = means.sort_values("effective_rank_input")
    front = ordered[ordered["accuracy"] >= ordered["accuracy"].cummax()]
    axes.step(front["effective_rank_input"], front["accuracy"], where="post", color="grey", linewidth=1)
    tidy(axes, "The study's Figure 21", "Effective rank, input basis", "Test accuracy, %")
    legend(axes)
    return figure


def _galleries(runs: Runs, record: CPRecord) -> Chooser:
    data = runs.results["data"]
    names = [f"{row.variant}, rank {row.rank}" for row in runs.table.loc[record.shown].itertuples()]
    rows = [
        *(f"eigenvector {n + 1}" for n in range(SHOWN)),
        *(f"factor {n // 2 + 1}, {('left', 'right')[n % 2]}" for n in range(4)),
    ]
    panels: dict[tuple[int, ...], list[Part]] = {}
    for place, name in enumerate(names):
        vectors = np.concatenate([record.eigenvectors[place], record.factors[place, :, :4]], axis=1).swapaxes(0, 1)
        sheet = gallery(vectors.reshape(len(rows), -1, *data["image_shape"]), rows, data["classes"])
        panels[(place,)] = [Picture(f"factors_{name}", sheet, "The study's Figure 22, in the input basis.")]
    return Chooser({"Model": names}, panels)
