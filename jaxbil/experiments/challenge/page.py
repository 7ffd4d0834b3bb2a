"""The challenge task's report."""

import pandas as pd

from jaxbil.drawing import Figure, curves, gallery, legend, tidy
from jaxbil.experiments.images.page import BAND, by_group, image_page
from jaxbil.report.parts import Page, Picture, Section, Table
from jaxbil.runs import Runs

_COLUMNS = ("target", "positive 1", "positive 2", "negative 1", "negative 2", "linear term")


def make_page(runs: Runs) -> Page:
    saved, table, figure = runs.analysis, runs.table, Figure(6.5, 3.5)
    sheet = gallery(
        saved["pictures"].reshape(-1, len(_COLUMNS), *runs.results["data"]["image_shape"]), saved["pictured"], _COLUMNS
    )
    axes = figure.subplots()
    curves(axes, runs.tables["spectra"].eval("size = abs(value)"), "place", "size", "regime")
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
