"""The language report: the circuits of the first seed, and then the training."""

import numpy as np
import pandas as pd

from jaxbil.language.circuits.columns import r_column
from jaxbil.language.circuits.config import FEATURES_FILE
from jaxbil.language.circuits.pages import figures
from jaxbil.language.circuits.pages.checks import left_out_sections, warnings
from jaxbil.language.circuits.pages.explorer import labelled_features
from jaxbil.language.circuits.pages.features import circuit_sections, opening
from jaxbil.language.circuits.statistics import share_well_predicted
from jaxbil.language.saes.training import VERSION_SIXTEENTHS
from jaxbil.language.training.negation import NO_EDIT, PRODUCT, RANDOM_PRODUCT
from jaxbil.language.training.study import LanguageAnalysis
from jaxbil.report.drawing import Figure, colour, tidy
from jaxbil.report.page import Element, Page, Picture, Section, Table, counted, number, provenance, short_name
from jaxbil.study.runs import Runs

_COLUMNS = {
    "loss": "Validation loss",
    "unexplained_in": "Input SAE, unexplained",
    "unexplained_out": "Output SAE, unexplained",
    f"mean_{r_column(2)}": "Mean r, rank 2",
}


def make_page(runs: Runs) -> Page:
    config = runs.config
    data = runs.results["data"]
    analysis = runs.record(LanguageAnalysis)
    table = runs.stored_table()
    row = table[~table["diverged"]].iloc[0]
    diverged = table.loc[table["diverged"], "seed"]
    training: list[Element] = [
        Table(summary(runs)),
        Picture("training", _curves(analysis.history, config["epochs"]), f"Seed {row.seed}."),
    ]
    sections = [
        *circuit_sections(analysis.circuits, row, config),
        Section("Training", "The loss is in nats a token, on packed rows.", training),
        _sae_training(analysis.sae_training),
        *left_out_sections(analysis.circuits, row, data.get("census")),
    ]
    found = opening(analysis.circuits)
    if analysis.negation is not None:
        shares = analysis.negation.groupby("edit", sort=False).mean()
        found.insert(0, _negation_found(shares["negated"]))
        sections.insert(1, _negation(shares))
    return Page(
        title=f"A bilinear transformer on {short_name(data['name'])}",
        subtitle=(
            f"{counted(config['layers'], 'layer')} of width {config['width']}, trained on {config['epochs']} x "
            f"{data['train_tokens']:,} tokens. Layer {row.layer:.0f} of seed "
            f"{row.seed} is analysed on {row.tokens:,.0f} tokens."
        ),
        opening=found,
        warnings=[
            *(f"Seed {seed} diverged. Try a lower learning rate." for seed in diverged),
            *warnings(analysis.circuits, row),
        ],
        sections=sections,
        facts={"Validation text": data["validation"], **provenance(runs.results)},
        csv_files={FEATURES_FILE: labelled_features(analysis.circuits)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    measures = {label: runs.table[column].map(number) for column, label in _COLUMNS.items()}
    return pd.DataFrame({"Seed": runs.table["seed"], **measures})


def _curves(history: dict[str, np.ndarray], epochs: int) -> Figure:
    figure = Figure(6, 3)
    axes = figure.subplots()
    for index, (key, label) in enumerate({"loss": "training", "valid_loss": "some validation rows"}.items()):
        curve = history[key]
        epochs_done = np.arange(1, len(curve) + 1) * epochs / len(curve)
        axes.plot(epochs_done, curve, color=colour(index), label=label)
    axes.legend(frameon=False)
    tidy(axes, "", "Epoch", "Loss")
    return figure


def _sae_training(features: pd.DataFrame) -> Section:
    versions = {f"v{version}": rows for version, rows in features.groupby("version")}
    table = pd.DataFrame(
        {
            "Checkpoint": name,
            "Share of training": f"{sixteenths / 16:.0%}",
            "Unexplained variance": number(rows["unexplained"].iloc[0]),
            "Features with an r": rows[r_column(2)].count(),
            "Mean r, rank 2": number(rows[r_column(2)].mean()),
            "Above 0.75": number(share_well_predicted(rows), ".1%"),
        }
        for sixteenths, (name, rows) in zip((*VERSION_SIXTEENTHS, 16), versions.items(), strict=True)
    )
    about = (
        "Each checkpoint of the output SAE trained twice as long as the last. In the reproduction study's Figure 15, "
        "mean r at rank 2 rises from 0.15 to 0.39."
    )
    return Section(
        "Correlation as the SAE trains",
        about,
        [Table(table), Picture("sae_training", figures.correlation(versions), "By checkpoint.")],
    )


def _negation_found(right: pd.Series) -> str:
    return (
        f"The model ends {right[NO_EDIT]:.0%} of negated sentences rightly. Without the product of negation and "
        f"sentiment in its weights, that is {right[PRODUCT]:.0%}, and without a product of random directions "
        f"{right[RANDOM_PRODUCT]:.0%}."
    )


def _negation(shares: pd.DataFrame) -> Section:
    rows = shares.map("{:.0%}".format).reset_index()
    about = (
        "A quarter of the generated sentences hold a “not”, which flips the ending. Contrasts give a negation and a "
        "sentiment direction in the MLP's input. The features that multiply them most strongly lead the circuits "
        "below. Each row removes something from the weights, and counts the held-out sentences that still end rightly."
    )
    return Section("The negation circuit", about, [Table(rows.set_axis(["Removed", "Negated", "Others"], axis=1))])
