"""The vision report, from a run's saved numbers."""

import pandas as pd

from jaxbil import plots
from jaxbil.experiments.images.page import BAND, image_page
from jaxbil.experiments.vision.sections import model_sections
from jaxbil.report.parts import Page, Picture, Section, Table, spread
from jaxbil.runs import Runs


def make_page(runs: Runs) -> Page:
    return image_page(runs, "Bilinear classifiers", [] if runs.table["diverged"].all() else _sections(runs))


def summary(runs: Runs) -> pd.DataFrame:
    """A row per regime: mean ± standard deviation over the seeds that did not diverge."""
    return pd.DataFrame(
        {
            "Regime": regime,
            "Noise": f"{rows['noise'].iloc[0]:g}",
            "Weight decay": f"{rows['weight_decay'].iloc[0]:g}",
            "Seeds": rows["accuracy"].count(),
            "Accuracy, %": spread(100 * rows["accuracy"], 2),
            "Rank (embedding)": spread(rows["effective_rank_embed"], 1),
            "Rank (input)": spread(rows["effective_rank_input"], 1),
        }
        for regime, rows in runs.table.groupby("regime", sort=False)
    )


def _sections(runs: Runs) -> list[Section]:
    return [
        Section(
            "Accuracy against effective rank",
            "Each class's logit is a quadratic form, and its effective rank counts the eigenvalues that matter. "
            "The rank depends on the basis: the embedding basis is the model's own coordinates, which the study "
            "reports, and the input basis is the pixels, where the rank belongs to the function alone.",
            [
                Table(summary(runs)),
                Picture("accuracy_vs_rank", plots.accuracy_vs_rank(runs), "A point per model."),
            ],
        ),
        *model_sections(runs),
        Section(
            "Training",
            "The training loss is on noisy images in regimes with noise; test images are always clean.",
            [Picture("training_curves", plots.training_curves(runs), BAND)],
        ),
    ]
