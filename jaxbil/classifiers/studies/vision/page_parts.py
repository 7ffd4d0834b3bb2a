"""What the pages on classifiers of one layer and of several have in common."""

import dataclasses

import pandas as pd

from jaxbil.classifiers.analyses.over_training import TrainingSpectra
from jaxbil.classifiers.figures.over_training import spectra_over_training
from jaxbil.classifiers.figures.regimes import losses_and_accuracy
from jaxbil.classifiers.studies.images_page import BAND, example_noun
from jaxbil.report.page import Picture, Section, Table, number
from jaxbil.study.runs import Runs


def trained_here(runs: Runs) -> bool:
    """A checkpoint that was trained elsewhere has no seed, regime or training curves."""
    return "seed" in runs.table


def band_caption(runs: Runs) -> str:
    return BAND if trained_here(runs) else ""


def finished_models(runs: Runs, regime: str) -> pd.DataFrame:
    return runs.table[(runs.table["regime"] == regime) & ~runs.table["diverged"]]


def accuracy_clause(runs: Runs, models: pd.DataFrame, remark: str = "") -> str:
    where = f"In regime {_described(models.iloc[0])}{remark}, the" if trained_here(runs) else "The"
    subject = "model gets" if len(models) == 1 else f"{len(models)} models get on average"
    return f"{where} {subject} {models['accuracy'].mean():.1%} of the test {example_noun(runs.results['data'])} right"


def _described(model: pd.Series) -> str:
    return f"“{model['regime']}” (input noise {model['noise']:g}, weight decay {model['weight_decay']:g})"


def training_sections(runs: Runs, spectra: TrainingSpectra | None, seed_cosine: str, compared: str) -> list[Section]:
    """`seed_cosine` says how two seeds are compared, and `compared` names what of two epochs is."""
    if not trained_here(runs):
        return []
    examples = example_noun(runs.results["data"])
    curves = Section(
        "Training",
        f"The training loss is on noisy {examples} in regimes with noise; test {examples} are always clean.",
        [Picture("training_curves", losses_and_accuracy(runs), BAND)],
    )
    return [*_seed_sections(runs.table, seed_cosine), curves, *_over_training_sections(spectra, compared)]


def _seed_sections(table: pd.DataFrame, about: str) -> list[Section]:
    """None with a single seed, or for a stored run that has not measured this."""
    if "model_similarity" not in table or table["model_similarity"].isna().all():
        return []
    headings = {"model_similarity": "Similarity", "model_similarity_control": "With shuffled inputs"}
    rows = pd.DataFrame(
        {"Regime": regime, **{name: number(models[column].mean()) for column, name in headings.items()}}
        for regime, models in table.groupby("regime", sort=False)
    )
    control = (
        "Two parts are left out, since they would make unlike nets look alike: what all classes' logits share, and "
        "each logit's value on the mean input. "
        "As a control, one of the two nets reads its inputs in a shuffled order."
    )
    return [Section("Similarity across seeds", f"{about} {control}", [Table(rows)])]


def _over_training_sections(spectra: TrainingSpectra | None, compared: str) -> list[Section]:
    if spectra is None:
        return []
    about = (
        "The models at the epochs that were kept, less their mean logit. Their similarity is the cosine of their "
        f"{compared} for standard Gaussian inputs, and needs no data."
    )
    by_regime = dataclasses.replace(spectra, members=spectra.members[["regime", "seed"]])
    picture = Picture("spectra_over_training", spectra_over_training(by_regime), BAND)
    return [Section("Spectra over training", about, [picture])]
