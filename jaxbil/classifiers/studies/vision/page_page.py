"""The vision report, from a run's saved numbers."""

import dataclasses

import pandas as pd

from jaxbil.classifiers.figures import over_training, regimes
from jaxbil.classifiers.studies.images_page import ALL_DIVERGED, BAND, example_noun, image_page
from jaxbil.classifiers.studies.images_page_seeds import seed_sections
from jaxbil.classifiers.studies.vision import deep_page
from jaxbil.classifiers.studies.vision.columns import LINEAR_ACCURACY
from jaxbil.classifiers.studies.vision.deep_record import DeepRecord
from jaxbil.classifiers.studies.vision.measure_classifier_record import ClassifierRecord
from jaxbil.classifiers.studies.vision.page import opening
from jaxbil.classifiers.studies.vision.page_sections import detail_sections, leading_sections, rank_text
from jaxbil.report.page import Page, Picture, Section, Table, spread
from jaxbil.study.runs import Runs

_TITLE = "Bilinear classifiers"
_PAPER_DATA = ("mnist", "fashion_mnist")


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, _TITLE, [ALL_DIVERGED], [], _PAPER_DATA)
    if not deep_page.is_deep(runs):
        return image_page(runs, _TITLE, opening(runs), [*_sections(runs), *_training_sections(runs)], _PAPER_DATA)
    title = f"{_TITLE} of {runs.config['layers']} layers"
    sections = [*deep_page.sections(runs, summary(runs)), *_training_sections(runs)]
    return image_page(runs, title, deep_page.opening(runs), sections, _PAPER_DATA)


def summary(runs: Runs) -> pd.DataFrame:
    """A row per regime: mean ± standard deviation over the seeds that did not diverge."""
    return pd.DataFrame(
        {
            "Regime": regime,
            "Noise": f"{rows['noise'].iloc[0]:g}",
            "Weight decay": f"{rows['weight_decay'].iloc[0]:g}",
            "Seeds": rows["accuracy"].count(),
            **(deep_page.scores(rows) if deep_page.is_deep(runs) else _scores(rows)),
        }
        for regime, rows in runs.table.groupby("regime", sort=False)
    )


def _scores(rows: pd.DataFrame) -> dict[str, str]:
    return {
        "Accuracy, %": spread(100 * rows["accuracy"], 2),
        **({"Linear part, %": spread(100 * rows[LINEAR_ACCURACY], 2)} if LINEAR_ACCURACY in rows else {}),
        "Rank (embedding)": spread(rows["effective_rank_embed"], 1),
        "Rank (input)": spread(rows["effective_rank_input"], 1),
    }


def _sections(runs: Runs) -> list[Section]:
    return [
        *leading_sections(runs),
        Section(
            "Accuracy against effective rank",
            rank_text(runs.results["data"]),
            [
                Table(summary(runs)),
                Picture("accuracy_vs_rank", regimes.accuracy_vs_rank(runs), "A point per model."),
            ],
        ),
        *detail_sections(runs),
    ]


def _training_sections(runs: Runs) -> list[Section]:
    examples = example_noun(runs.results["data"])
    return [
        *seed_sections(runs.table, deep_page.is_deep(runs)),
        Section(
            "Training",
            f"The training loss is on noisy {examples} in regimes with noise; test {examples} are always clean.",
            [Picture("training_curves", regimes.losses_and_accuracy(runs), BAND)],
        ),
        *_over_training_sections(runs),
    ]


def _over_training_sections(runs: Runs) -> list[Section]:
    spectra = (runs.record(DeepRecord) if deep_page.is_deep(runs) else runs.record(ClassifierRecord)).over_training
    if spectra is None:
        return []
    about = (
        "The models at the epochs that were kept, less their mean logit. Their similarity is the cosine of their "
        f"{'coefficients' if deep_page.is_deep(runs) else 'logits'} for standard Gaussian inputs, and needs no data."
    )
    by_regime = dataclasses.replace(spectra, members=spectra.members[["regime", "seed"]])
    picture = Picture("spectra_over_training", over_training.spectra_over_training(by_regime), BAND)
    return [Section("Spectra over training", about, [picture])]
