"""What a page says about a regression: its terms in the target's own units, and its errors beside a linear model's."""

import pandas as pd

from jaxbil.classifiers.studies.vision.columns_page import largest_terms, terms_section
from jaxbil.classifiers.studies.vision.page_parts import finished_models, in_regime, training_sections
from jaxbil.classifiers.studies.vision.regression import RegressionRecord
from jaxbil.report.page import Section, Table, number, spread
from jaxbil.study.runs import Runs

_CLEARLY_WORSE = 0.02  # of R²


def opening(runs: Runs) -> list[str]:
    """About the leading setting. At least one model must have finished."""
    record = runs.record(RegressionRecord)
    assert record.interactions is not None
    regime = runs.table.loc[record.pictured[-1], "regime"]
    models = finished_models(runs, regime)
    means = models.mean(numeric_only=True)
    [target] = runs.results["data"]["classes"]
    subject = "model predicts" if len(models) == 1 else f"{len(models)} models predict"
    scores = (
        f"{in_regime(models)} the {subject} “{target}” in the test rows with an R² of {number(means['r2'])} and a root "
        f"mean squared error of {means['rmse']:.3g}. A linear model that is fitted to the same training rows has "
        f"{number(means['r2_linear'])} and {means['rmse_linear']:.3g}."
    )
    if means["r2"] < means["r2_linear"] - _CLEARLY_WORSE:
        scores += (
            " A bilinear model can do all that a linear one does, so this one is badly trained, and its terms should "
            "not be read as findings. If its training loss is high too, give it more epochs, a smaller batch_size or "
            "less noise and weight decay. If that loss is low, it has overfitted, and needs more rows or less width."
        )
    elif means["rmse"] >= means["rmse_linear"]:
        scores += " So the products bring no gain here, and those below should not be read as findings."
    terms = largest_terms(record.interactions[record.interactions["regime"] == regime], by_class=False)
    return [scores, f"{terms} These are in the units of “{target}”, for a standard deviation of each column."]


def scores(rows: pd.DataFrame) -> dict[str, str]:
    """The cells of a summary's row."""
    return {
        "Test R²": spread(rows["r2"], 3),
        "Linear model's R²": number(rows["r2_linear"].mean()),
        "Error": number(rows["rmse"].mean(), ".3g"),
        "Linear model's error": number(rows["rmse_linear"].mean(), ".3g"),
    }


def sections(runs: Runs, summary: pd.DataFrame) -> list[Section]:
    record = runs.record(RegressionRecord)
    assert record.interactions is not None
    about = (
        "R² is the share of the target's variance that a model explains, where always answering the mean gets 0. The "
        "error is the root mean square on the test rows, in the target's units. The linear model is least squares on "
        "the same training rows, so the gap between the two is what products of columns add. Noise and weight decay "
        "shrink the coefficients."
    )
    return [
        terms_section(runs, record.interactions, record.pictured),
        Section("The model against a linear one", about, [Table(summary)]),
        *training_sections(runs, record.over_training, "predictions"),
    ]
