"""Truncation curves, and how alike the seeds' eigenvectors are, at each width."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import mapped_back
from jaxbil.classifiers.analyses.eigenvectors_truncation import truncation_accuracy
from jaxbil.classifiers.analyses.similarity import eigenvector_similarity
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.images import finished_members, member_table
from jaxbil.classifiers.studies.vision.measure import ACCURACY_WHEN_TRUNCATED, ACCURACY_WITH_TOO_FEW, KEPT, TOO_FEW
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum, effective_rank

_MOST_KEPT = 50


@dataclasses.dataclass(frozen=True)
class SizeRecord:
    """`truncation` has a row per model and `k`. `similarity` has one per pair of seeds, class and `rank`."""

    truncation: pd.DataFrame
    similarity: pd.DataFrame


def measure(trained: Trained, test: Split, progress: bool) -> tuple[pd.DataFrame, SizeRecord]:
    measures = {}
    curves = []
    pictures: dict[int, dict[int, Spectrum]] = defaultdict(dict)  # by width, then by seed
    for index, member, weights in finished_members(trained, progress):
        embed = weights["embed.weight"]
        spectrum = decompose(BilinearMLP.from_weights(weights).interaction("embed"), progress=False)
        accuracy = truncation_accuracy(spectrum.truncate(min(_MOST_KEPT, spectrum.k)), test.x @ embed.T, test.y)
        curves.append(pd.DataFrame({"width": member["width"], "k": 1 + np.arange(len(accuracy)), "accuracy": accuracy}))
        measures[index] = {
            "effective_rank_embed": np.nanmean(effective_rank(spectrum)),
            ACCURACY_WHEN_TRUNCATED: accuracy[:KEPT][-1],
            ACCURACY_WITH_TOO_FEW: accuracy[:TOO_FEW][-1],
        }
        pictures[member["width"]][member["seed"]] = mapped_back(spectrum.truncate(min(KEPT, spectrum.k)), embed)
    record = SizeRecord(pd.concat(curves, ignore_index=True), _similarity(pictures))
    return member_table(trained, measures), record


def _similarity(pictures: dict[int, dict[int, Spectrum]]) -> pd.DataFrame:
    rows = []
    for width, by_seed in pictures.items():
        for pair, (first, second) in enumerate(itertools.combinations(by_seed, 2)):
            cosines = eigenvector_similarity(by_seed[first], by_seed[second])
            controls = eigenvector_similarity(by_seed[first], _with_classes_shifted(by_seed[second]))
            rows += [
                (width, pair, rank + 1, cosine, first, second, controls[label, rank])
                for (label, rank), cosine in np.ndenumerate(cosines)
            ]
    columns = ["width", "pair", "rank", "cosine", "first_seed", "second_seed", "cosine_control"]
    return pd.DataFrame(rows, columns=columns).astype(float)


def _with_classes_shifted(spectrum: Spectrum) -> Spectrum:
    return Spectrum(np.roll(spectrum.values, 1, 0), np.roll(spectrum.vectors, 1, 0))
