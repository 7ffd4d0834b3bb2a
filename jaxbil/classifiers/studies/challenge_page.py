"""The challenge task's report."""

import pandas as pd

from jaxbil.classifiers.studies.challenge import PICTURES, ChallengeRecord
from jaxbil.classifiers.studies.images_page import BAND, by_group, chance_cosine, image_page, means_by
from jaxbil.report.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.report.page import Page, Picture, Section, Table
from jaxbil.study.runs import Runs


def make_page(runs: Runs) -> Page:
    record = runs.record(ChallengeRecord)
    table = runs.table
    pictures = record.pictures.reshape(-1, len(PICTURES), *runs.results["data"]["image_shape"])
    sheet = gallery(pictures, record.pictured, PICTURES)
    figure = Figure(6.5, 3.5)
    axes = figure.subplots()
    curves(axes, record.spectra.eval("size = abs(value)"), "place", "size", "regime")
    axes.set_yscale("log")
    tidy(axes, "Input basis", "Eigenvalue, by descending size", "|eigenvalue|")
    legend(axes, "Regime")
    about = (
        "The logit of true minus false is the eigenpairs' terms, a linear term and a constant; on the test images they "
        f"add up to the model within {table['decomposition_error'].max():.0e} of its largest value."
    )
    caption = "The reproduction study's Figure 8, in the input basis, for each regime's first seed."
    sections = [
        Section("Decomposition", about, [Picture("eigenvectors", sheet, caption), Table(summary(runs))]),
        Section("Spectra", "The reproduction study's Figure 9.", [Picture("spectra", figure, BAND)]),
    ]
    return image_page(runs, "The challenge task", _opening(runs), sections)


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "accuracy": "Accuracy, %",
        "accuracy_with_noise": "With the training noise, %",
        "target_cosine": "|cos| with the target",
        "effective_rank_embed": "Rank (embedding)",
        "effective_rank_input": "Rank (input)",
        "constant": "Constant",
    }
    return by_group(
        runs.table, {"regime": "Regime"}, {key: name for key, name in measures.items() if key in runs.table}
    )


def _opening(runs: Runs) -> list[str]:
    means = means_by(runs.table, "regime").sort_values("target_cosine", ascending=False)
    has_learnt = means["accuracy"] > means["majority"]
    failed = ", ".join(f"“{name}” ({accuracy:.1%})" for name, accuracy in means.loc[~has_learnt, "accuracy"].items())
    caveat = []
    if failed:
        caveat = [f"These regimes do no better than that, so their eigenvectors do not show a solution: {failed}."]
        if runs.config.get("clamp", True) and (means.loc[~has_learnt, "noise"] > 0).any():
            caveat[0] += " Clamping the noise brightens the training images alone; --config.clamp=False turns it off."
    means = means[has_learnt] if has_learnt.any() else means
    best = means.iloc[0]
    worst = means.iloc[-1]
    others = f", down to {worst['target_cosine']:.2f} in “{worst.name}”" if len(means) > 1 else ""
    return [
        f"The top positive eigenvector has a |cos| of {best['target_cosine']:.2f} with the target in regime "
        f"“{best.name}”{others}; a random picture has about {chance_cosine(runs.results['data']):.2f}.",
        f"An image is true if its cosine with the target or its complement is above {runs.config['threshold']}. "
        f"In “{best.name}”, the test accuracy is {best['accuracy']:.1%}; always giving the commoner answer gets "
        f"{best['majority']:.1%}.",
        *caveat,
    ]
