"""What the pages on classifiers of one layer and of several have in common."""

import dataclasses

import pandas as pd

from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.figures.over_training import spectra_over_training
from jaxbil.classifiers.figures.regimes import losses_and_accuracy
from jaxbil.classifiers.studies.images_page import BAND, example_noun
from jaxbil.classifiers.studies.vision import grid
from jaxbil.report.page import Picture, Section, Table, number
from jaxbil.study.runs import Runs


def trained_here(runs: Runs) -> bool:
    """A checkpoint that was trained elsewhere has no seed, regime or training curves."""
    return "seed" in runs.table


def band_caption(runs: Runs) -> str:
    return BAND if trained_here(runs) else ""


def finished_models(runs: Runs, regime: str) -> pd.DataFrame:
    return runs.table[(runs.table["regime"] == regime) & ~runs.table["diverged"]]


def accuracy_clause(runs: Runs, models: pd.DataFrame) -> str:
    where = f"{in_regime(models)} the" if trained_here(runs) else "The"
    subject = "model gets" if len(models) == 1 else f"{len(models)} models get on average"
    return f"{where} {subject} {models['accuracy'].mean():.1%} of the test {example_noun(runs.results['data'])} right"


def in_regime(models: pd.DataFrame) -> str:
    """The start of a sentence about one setting's models."""
    first = models.iloc[0]
    return f"In regime “{first['regime']}” (input noise {first['noise']:g}, weight decay {first['weight_decay']:g}),"


def training_sections(
    runs: Runs, spectra: TrainingSpectra | None, compared: str, seed_cosine: str = ""
) -> list[Section]:
    """`compared` names what of two models is compared, and `seed_cosine` says how, if they are no quadratics."""
    if not trained_here(runs):
        return []
    examples = example_noun(runs.results["data"])
    curves = Section(
        "Training",
        f"The training loss is on noisy {examples} in regimes with noise; test {examples} are always clean.",
        [Picture("training_curves", losses_and_accuracy(runs), BAND)],
    )
    seed_cosine = seed_cosine or (
        f"The cosine of two seeds' {compared} as functions, which is 1 if they are equal up to a factor. It is "
        "computed from the weights, for Gaussian inputs with the mean and covariance of the training data."
    )
    return [*_seed_sections(runs, seed_cosine), curves, *_over_training_sections(runs, spectra, compared)]


def _seed_sections(runs: Runs, about: str) -> list[Section]:
    """None with a single seed, or for a stored run that has not measured this."""
    table = runs.table
    if "model_similarity" not in table or table["model_similarity"].isna().all():
        return []
    headings = {"model_similarity": "Similarity", "model_similarity_control": "With shuffled inputs"}
    rows = pd.DataFrame(
        {"Regime": regime, **{name: number(models[column].mean()) for column, name in headings.items()}}
        for regime, models in table.groupby("regime", sort=False)
    )
    left_out = (
        "Two parts are left out, since they would make unlike nets look alike: what all classes' logits share, and "
        "each logit's value on the mean input."
        if _has_classes(runs)
        else "The prediction on the mean input is left out, since it would make unlike nets look alike."
    )
    control = f"{left_out} As a control, one of the two nets reads its inputs in a shuffled order."
    return [Section("Similarity across seeds", f"{about} {control}", [Table(rows)])]


def _has_classes(runs: Runs) -> bool:
    return len(runs.results["data"]["classes"]) > 1


def _over_training_sections(runs: Runs, spectra: TrainingSpectra | None, compared: str) -> list[Section]:
    if spectra is None:
        return []
    about = (
        f"The models at the epochs that were kept{', less their mean logit' * _has_classes(runs)}. Their similarity is "
        f"the cosine of their {compared} for standard Gaussian inputs, and needs no data."
    )
    is_pictured = runs.table["regime"].isin(runs.table["regime"][grid.pictured_models(runs.stored_table())])
    by_regime = dataclasses.replace(spectra, members=runs.table.loc[is_pictured, ["regime", "seed"]])
    picture = Picture("spectra_over_training", spectra_over_training(by_regime), BAND)
    return [Section("Spectra over training", about, [picture])]
