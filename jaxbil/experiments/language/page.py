"""The language report: training, then the circuits of the first seed."""

import copy

import numpy as np
import pandas as pd

from jaxbil import plots
from jaxbil.drawing import Figure, colour, tidy
from jaxbil.experiments.circuits.sections import circuit_sections, warnings
from jaxbil.experiments.language.sae_task import STAGES
from jaxbil.report.parts import STUDY, Page, Part, Picture, Section, Table, number, provenance
from jaxbil.runs import Runs

_COLUMNS = {
    "loss": "Validation loss",
    "unexplained_in": "Input SAE, unexplained",
    "unexplained_out": "Output SAE, unexplained",
    "mean_r_rank_2": "Mean r, rank 2",
}


def make_page(runs: Runs) -> Page:
    config, data, shown = runs.config, runs.results["data"], copy.copy(runs)
    shown.table = runs.table[~runs.table["diverged"]]
    row, diverged = shown.table.iloc[0], runs.table.loc[runs.table["diverged"], "seed"]
    training: list[Part] = [
        Table(summary(runs)),
        Picture("training", _curves(runs), f"Seed {row.seed}, as is all that follows."),
    ]
    return Page(
        title=f"A bilinear transformer on {data['name']}",
        subtitle=(
            f"{config['layers']} layers of width {config['width']}, trained on {config['epochs']} x "
            f"{data['train_tokens']:,} tokens. Layer {row.layer:.0f} is analysed on {row.tokens:,.0f} tokens."
        ),
        warnings=[*(f"Seed {seed} diverged. Try a lower learning rate." for seed in diverged), *warnings(shown)],
        source=STUDY,
        claims=runs.results["claims"],
        sections=[
            Section("Training", "The loss is in nats a token, on packed rows.", training),
            _sae_training(runs),
            *([_negation(runs.tables["negation"])] if "negation" in runs.tables else []),
            *circuit_sections(shown),
        ],
        facts={"Validation text": data["validation"], **provenance(runs.results)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    return pd.DataFrame(
        {"Seed": runs.table["seed"], **{name: runs.table[key].map(number) for key, name in _COLUMNS.items()}}
    )


def _curves(runs: Runs) -> Figure:
    figure = Figure(6, 3)
    axes = figure.subplots()
    for index, (key, label) in enumerate({"loss": "training", "valid_loss": "some validation rows"}.items()):
        curve = runs.analysis[f"history_{key}"]
        axes.plot(
            np.arange(1, len(curve) + 1) * runs.config["epochs"] / len(curve), curve, color=colour(index), label=label
        )
    axes.legend(frameon=False)
    tidy(axes, "", "Epoch", "Loss")
    return figure


def _sae_training(runs: Runs) -> Section:
    stages = {f"v{version}": rows for version, rows in runs.tables["sae_training"].groupby("version")}
    table = pd.DataFrame(
        {
            "Checkpoint": name,
            "Share of training": f"{stage / STAGES[-1]:.0%}",
            "Unexplained variance": number(rows["unexplained"].iloc[0]),
            "Features with an r": rows["r_rank_2"].count(),
            "Mean r, rank 2": number(rows["r_rank_2"].mean()),
            "Above 0.75": number((rows["r_rank_2"].dropna() > 0.75).mean(), ".1%"),
        }
        for stage, (name, rows) in zip(STAGES, stages.items(), strict=True)
    )
    about = (
        "Each checkpoint of the output SAE trained twice as long as the last. In the study's Figure 15, mean r at "
        "rank 2 rises from 0.15 to 0.39."
    )
    return Section(
        "Correlation as the SAE trains",
        about,
        [Table(table), Picture("sae_training", plots.correlation(stages), "By checkpoint.")],
    )


def _negation(table: pd.DataFrame) -> Section:
    shares = table.groupby("edit", sort=False, as_index=False).mean()
    rows = shares.assign(**{kind: shares[kind].map("{:.0%}".format) for kind in ("negated", "plain")})
    about = (
        "A quarter of the generated sentences hold a “not”, which flips the ending. Contrasts give a negation and a "
        "sentiment direction in the MLP's input. The features that multiply them most strongly lead the circuits "
        "below. Each row removes something from the weights, and counts the fresh sentences that still end rightly."
    )
    return Section("The negation circuit", about, [Table(rows.set_axis(["Removed", "Negated", "Others"], axis=1))])
