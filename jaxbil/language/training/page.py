"""The language report: any twins side by side, the circuits of the first member, and then the training."""

import dataclasses

import pandas as pd

from jaxbil.language.circuits.columns import r_column
from jaxbil.language.circuits.config import FEATURES_FILE
from jaxbil.language.circuits.eigenpairs import analysed_rows, member_table
from jaxbil.language.circuits.pages import figures
from jaxbil.language.circuits.pages.checks import fit_note, has_fit, left_out_sections, warnings
from jaxbil.language.circuits.pages.explorer import labelled_features
from jaxbil.language.circuits.pages.features import circuit_sections, opening
from jaxbil.language.circuits.statistics import share_well_predicted
from jaxbil.language.saes.training import VERSION_SIXTEENTHS
from jaxbil.language.training import twins
from jaxbil.language.training.negation import NO_EDIT, PRODUCT, RANDOM_PRODUCT
from jaxbil.language.training.study import LanguageAnalysis, loss_curve
from jaxbil.language.training.task import MLPS
from jaxbil.report.drawing import Figure, colour, tidy
from jaxbil.report.page import Element, Page, Picture, Section, Table, counted, number, provenance, short_name
from jaxbil.study.runs import Runs

_DIVERGED = "The {} diverged. Try a lower learning rate."
_SAE_DIVERGED = "An SAE of the {} diverged, so it has a loss but no circuits. Try a lower sae_learning_rate."
_COLUMNS = {
    "loss": "Validation loss",
    "unexplained_in": "Input SAE, unexplained",
    "unexplained_out": "Output SAE, unexplained",
    f"mean_{r_column(2)}": "Mean r, rank 2",
    "fit_unexplained": "Fit, unexplained",
    "fit_unexplained_linear": "Linear map, unexplained",
}


def make_page(runs: Runs) -> Page:
    config = runs.config
    data = runs.results["data"]
    analysis = runs.record(LanguageAnalysis)
    table = member_table(runs)
    analysed = analysed_rows(table)
    row = analysed.iloc[0]
    member = _name(row.mlp, row.seed)
    training: list[Element] = [
        Table(_members(table)),
        Picture("training", _curves(loss_curve(analysis.history, config["epochs"])), f"The {member}."),
    ]
    about = "The loss is in nats a token, on packed rows."
    if "unigram_loss" in data:  # which earlier runs lack
        about += f" The tokens' frequencies alone give {number(data['unigram_loss'])}."
    sections = [
        *circuit_sections(analysis.circuits, row, config),
        Section("Training", about, training),
        _sae_training(analysis.sae_training),
        *left_out_sections(analysis.circuits, row, data.get("census")),
    ]
    found = list(filter(None, [*opening(analysis.circuits), fit_note(row)]))
    if analysis.negation is not None:
        shares = analysis.negation.groupby("edit", sort=False).mean()
        found.insert(0, _negation_found(shares["negated"], "fit" if has_fit(row) else "weights"))
        sections.insert(1, _negation(shares))
    page = Page(
        title=f"A {MLPS[row.mlp].title} transformer on {short_name(data['name'])}",
        subtitle=(
            f"{counted(config['layers'], 'layer')} of width {config['width']}, trained on {config['epochs']} x "
            f"{data['train_tokens']:,} tokens. Layer {row.layer:.0f} of the {member} is analysed on "
            f"{row.tokens:,.0f} tokens."
        ),
        opening=found,
        warnings=[
            *(
                (_DIVERGED if lost.diverged else _SAE_DIVERGED).format(_name(lost.mlp, lost.seed))
                for lost in table.drop(analysed.index).itertuples()
            ),
            *warnings(analysis.circuits, row),
        ],
        sections=sections,
        facts={"Validation text": data["validation"], **provenance(runs.results)},
        csv_files={FEATURES_FILE: labelled_features(analysis.circuits)},
    )
    if analysis.twins is None:
        return page
    features = analysis.twins.features
    whose = f"The rest is about the {member}. To see another twin here, repeat the command with it first in mlp."
    return dataclasses.replace(
        page,
        title=f"Twin transformers on {short_name(data['name'])}",
        exhibit=[Table(summary(runs)), twins.loss_curves(table, analysis.twins.curves)],
        opening=[*paragraphs(runs), whose, *found],
        sections=[twins.circuits_section(table, features), *sections],
        csv_files={**page.csv_files, twins.FEATURES_FILE: features.set_index(["mlp", "seed"]).reset_index()},
    )


def summary(runs: Runs) -> pd.DataFrame:
    table = member_table(runs)
    if table["mlp"].nunique() == 1:
        return _members(table)
    return twins.loss_table(table, runs.results["data"]["unigram_loss"])


def paragraphs(runs: Runs) -> list[str]:
    return twins.verdicts(member_table(runs))


def _name(mlp: str, seed: int) -> str:
    return f"{MLPS[mlp].title} transformer of seed {seed}"


def _members(table: pd.DataFrame) -> pd.DataFrame:
    measures = {label: table[column].map(number) for column, label in _COLUMNS.items() if column in table}
    return pd.DataFrame({"MLP": table["mlp"].map(twins.title), "Seed": table["seed"], **measures})


def _curves(curve: pd.DataFrame) -> Figure:
    figure = Figure(6, 3)
    axes = figure.subplots()
    for index, (key, label) in enumerate({"loss": "training", "valid_loss": "some validation rows"}.items()):
        axes.plot(curve["epoch"], curve[key], color=colour(index), label=label)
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


def _negation_found(right: pd.Series, source: str) -> str:
    return (
        f"The model ends {right[NO_EDIT]:.0%} of negated sentences rightly. Without the product of negation and "
        f"sentiment in its {source}, that is {right[PRODUCT]:.0%}, and without a product of random directions "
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
