"""The digits' interaction matrices against those of other writers' digits, and of letters."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from jaxbil.classifiers.analyses.eigenvectors import decompose_through, leading, mapped_back
from jaxbil.classifiers.analyses.similarity import permutation_test, spectrum_similarity
from jaxbil.errors import InputError
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import decompose

SIMILAR: Sequence[Any] = ("0O", "1I", "2Z", "5S")  # a digit, then a letter
DISSIMILAR = ("0X", "1W", "3H", "7O", "4A", "6F", "8L", "9R")
_RANKS = (1, 2, 5, 10, 20, 30, 50)
_PUBLISHED_RANK = 20
_PICTURES_A_SIGN = 5


@dataclasses.dataclass(frozen=True)
class Against:
    """[seeds, main digits, classes]: one measure's similarities with the other digits' model, and the letters'."""

    digits: np.ndarray
    letters: np.ndarray


@dataclasses.dataclass(frozen=True)
class TransferRecord:
    """`pictures` are those of the digit 0 and the letters O and X, for the last seed. `letters` names the classes."""

    exact: Against
    published: Against
    cosine: Against
    letters: np.ndarray
    pictures: np.ndarray
    tests: pd.DataFrame
    by_rank: pd.DataFrame
    cosines: pd.DataFrame


class _Views:
    """One model's form, its `exact` input-basis spectrum, and the `published` one, which holds pixel pictures."""

    def __init__(self, model: BilinearMLP) -> None:
        embed = model.embed[...]
        in_embed = model.interaction("embed")
        self.form = model.interaction()
        self.spectra = {
            "exact": decompose_through(in_embed, embed)[0],
            "published": mapped_back(decompose(in_embed, progress=False), embed),
        }
        by_sign = [leading(self.spectra["published"], sign, _PICTURES_A_SIGN)[1] for sign in (+1, -1)]
        self.pictures = np.concatenate(by_sign, axis=1)

    def similarities(self, other: "_Views") -> dict[str, np.ndarray]:
        """By measure, [our classes, theirs]."""
        return {
            "exact": np.asarray(similarity(self.form, other.form)),
            "published": self.truncated_similarity(other, "published", _PUBLISHED_RANK),
            "cosine": self.cosines(other).mean(-1),
        }

    def truncated_similarity(self, other: "_Views", measure: str, k: int) -> np.ndarray:
        ours, theirs = (views.spectra[measure] for views in (self, other))
        return spectrum_similarity(ours.truncate(min(k, ours.k)), theirs.truncate(min(k, theirs.k)))

    def cosines(self, other: "_Views") -> np.ndarray:
        """[our classes, theirs, pictures]: each of our pictures' best |cos| among theirs."""
        return np.abs(np.nan_to_num(np.einsum("aiw,bjw->abij", self.pictures, other.pictures))).max(-1)


def compare_models(
    models: Mapping[tuple[str, int], BilinearMLP], digits: Sequence[str], letters: Sequence[str]
) -> TransferRecord:
    """`models` are by source and seed. Models of one seed are compared."""
    places = {pair: (digits.index(pair[0]), letters.index(pair[1])) for pair in (*SIMILAR, *DISSIMILAR)}
    with_digits = []
    with_letters = []
    tests = []
    by_rank = []
    cosines: list[tuple[int, float, float]] = []
    for seed in _complete_seeds(models):
        main = _Views(models["main", seed])
        of_letters = _Views(models["letters", seed])
        with_digits.append(main.similarities(_Views(models["digits", seed])))
        with_letters.append(main.similarities(of_letters))
        for measure, matrix in with_letters[-1].items():
            tests.append({"seed": seed, "measure": measure, **_tested(matrix, places)})
        for measure, k in itertools.product(main.spectra, _RANKS):
            matrix = main.truncated_similarity(of_letters, measure, k)
            for pair, place in places.items():
                by_rank.append((measure, k, "similar" if pair in SIMILAR else "dissimilar", pair, matrix[place]))
        best = main.cosines(of_letters)
        cosines += zip(itertools.count(1), best[places["0O"]], best[places["0X"]])

    def against(measure: str) -> Against:
        return Against(*(np.stack([seed[measure] for seed in side]) for side in (with_digits, with_letters)))

    zero = main.pictures[digits.index("0")]
    return TransferRecord(
        exact=against("exact"),
        published=against("published"),
        cosine=against("cosine"),
        letters=np.array(letters),
        pictures=np.stack([zero, *(of_letters.pictures[letters.index(letter)] for letter in "OX")]),
        tests=pd.DataFrame(tests),
        by_rank=pd.DataFrame(by_rank, columns=["measure", "k", "kind", "pair", "value"]),
        cosines=pd.DataFrame(cosines, columns=["place", "0O", "0X"]),
    )


def rank_column(pair: str) -> str:
    """In `TransferRecord.tests`: where the pair's letter ranks among all letters, for its digit."""
    return f"rank_{pair}"


def _complete_seeds(models: Mapping[tuple[str, int], BilinearMLP]) -> list[int]:
    seeds = [seed for source, seed in models if source == "main"]
    seeds = [seed for seed in seeds if ("digits", seed) in models and ("letters", seed) in models]
    if not seeds:
        raise InputError(
            "No seed trained on all three data sets without diverging. Lower learning_rate, and pass --overwrite."
        )
    return seeds


def _tested(matrix: np.ndarray, places: Mapping[str, tuple[int, int]]) -> dict[str, float]:
    similar = np.array([matrix[places[pair]] for pair in SIMILAR], float)
    dissimilar = np.array([matrix[places[pair]] for pair in DISSIMILAR], float)
    row = {
        "similar": similar.mean(),
        "dissimilar": dissimilar.mean(),
        "p_t_test": stats.ttest_ind(similar, dissimilar).pvalue,
        "p_permutation": permutation_test(matrix, [places[pair] for pair in SIMILAR]),
    }
    for pair, (digit, letter) in places.items():
        row[rank_column(pair)] = 1 + np.sum(matrix[digit] > matrix[digit, letter])
    return row
