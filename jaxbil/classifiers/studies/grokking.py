"""What the grokking study measures on each net, at each kept epoch."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.analyses.over_training import TrainingSpectra, weights_by_epoch
from jaxbil.classifiers.analyses.over_training_over_training import spectra_over_training
from jaxbil.classifiers.studies import grokking_fourier
from jaxbil.classifiers.studies.grokking_task import Examples, to_interaction
from jaxbil.errors import InputError
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.interaction import Interaction

LEARNED = 0.99  # the accuracy from which a net counts as knowing a set of pairs


@dataclasses.dataclass(frozen=True)
class GrokkingRecord:
    """The arrays have a row for each member of `finished`, which are those that did not diverge.

    Attributes:
        history: each metric, [finished, epochs].
        fourier: a row per member and kept epoch, with the measures of `structure`.
        lookup: one row, with those measures for a table of the training pairs.
        shares: the Fourier share by frequency, [finished, kept epochs, frequencies].
        vectors: the leading eigenvector for each wave over the answers, [finished, start and end, frequencies, 2p].
    """

    finished: np.ndarray
    history: dict[str, np.ndarray]
    spectra: TrainingSpectra
    fourier: pd.DataFrame
    lookup: pd.DataFrame
    shares: np.ndarray
    vectors: np.ndarray


def measure(trained: Trained, train: Examples, progress: bool) -> tuple[pd.DataFrame, GrokkingRecord]:
    finished = [index for index in range(len(trained.members)) if not trained.diverged(index)]
    if not finished:
        raise InputError("Every model diverged. Lower learning_rate, and pass --overwrite.")
    rows, shares, vectors = [], [], []
    for index in tqdm(finished, "Measuring", unit="model", disable=not progress):
        forms = {epoch: to_interaction(weights) for epoch, weights in weights_by_epoch(trained, index).items()}
        by_frequency = []
        for epoch, form in forms.items():
            matrices = _matrices(form)
            rows.append({"member": index, "epoch": epoch, **structure(matrices)})
            by_frequency.append(grokking_fourier.fourier_shares(matrices))
        shares.append(by_frequency)
        ends = (_matrices(forms[epoch]) for epoch in (min(forms), max(forms)))
        vectors.append(
            [grokking_fourier.leading_vectors(grokking_fourier.wave_matrices(matrices)) for matrices in ends]
        )

    record = GrokkingRecord(
        finished=np.array(finished),
        history={name: np.stack([trained.history(index)[name] for index in finished]) for name in trained.history(0)},
        spectra=spectra_over_training(trained, to_interaction, progress=progress),
        fourier=pd.DataFrame(rows),
        lookup=pd.DataFrame([structure(grokking_fourier.lookup_matrices(*train))]),
        shares=np.array(shares, np.float32),
        vectors=np.array(vectors, np.float32),
    )
    return pd.DataFrame(_row(trained, record, index) for index in range(len(trained.members))), record


def structure(matrices: np.ndarray) -> dict[str, float]:
    return {
        "fourier_share": grokking_fourier.fourier_shares(matrices).sum(),
        "wave_purity": grokking_fourier.purity(grokking_fourier.wave_matrices(matrices)),
        "answer_purity": grokking_fourier.purity(matrices),
    }


def _matrices(form: Interaction) -> np.ndarray:
    return np.asarray(form.matrices(), np.float64)


def _row(trained: Trained, record: GrokkingRecord, index: int) -> dict[str, Any]:
    if trained.diverged(index):
        return {**trained.members[index], "diverged": True}
    history = trained.history(index)
    at_end = f"member == {index} and epoch == {trained.epochs(index)}"
    return {
        **trained.members[index],
        "train_accuracy": float(history["train_accuracy"][-1]),
        "test_accuracy": float(history["test_accuracy"][-1]),
        "memorised_at": _first_epoch_learned(history["train_accuracy"]),
        "generalised_at": _first_epoch_learned(history["test_accuracy"]),
        **record.fourier.query(at_end)[record.lookup.columns].iloc[0],
        "effective_rank": record.spectra.outputs.query(at_end)["effective_rank"].mean(),
        "seed_similarity": record.spectra.models.query(at_end)["control"].item(),
        "diverged": False,
    }


def _first_epoch_learned(accuracy: np.ndarray) -> float:
    learned = np.flatnonzero(accuracy >= LEARNED)
    return learned[0] + 1.0 if learned.size else np.nan
