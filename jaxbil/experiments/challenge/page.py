"""The challenge task's report."""

import pandas as pd

from jaxbil.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.experiments.challenge.measure import PICTURES, ChallengeRecord
from jaxbil.experiments.images.page import BAND, by_group, image_page
from jaxbil.report.parts import Page, Picture, Section, Table
from jaxbil.runs import Runs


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
        f"An image is true if its cosine with the target or its complement is above {runs.config['threshold']}. "
        f"Always giving the commoner answer scores {table['majority'].max():.2%}. The logit of true minus false is the "
        "eigenpairs' terms, a linear term and a constant; on the test images they add up to the model within "
        f"{table['decomposition_error'].max():.0e} of its largest value."
    )
    return image_page(
        runs,
        "The challenge task",
        [
            Section(
                "Decomposition",
                about,
                [
                    Table(summary(runs)),
                    Picture(
                        "eigenvectors", sheet, "The study's Figure 8, in the input basis, for each regime's first seed."
                    ),
                ],
            ),
            Section("Spectra", "The study's Figure 9.", [Picture("spectra", figure, BAND)]),
        ],
    )


def summary(runs: Runs) -> pd.DataFrame:
    measures = {
        "accuracy": "Accuracy, %",
        "target_cosine": "|cos| with the target",
        "effective_rank_embed": "Rank (embedding)",
        "effective_rank_input": "Rank (input)",
        "constant": "Constant",
    }
    return by_group(runs.table, {"regime": "Regime"}, measures)
