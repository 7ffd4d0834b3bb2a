"""The digits' interaction matrices against those of other writers' digits, and of letters."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from jaxbil.analysis.eigenimages import decompose_through, leading, mapped_back
from jaxbil.analysis.likeness import permutation_test, spectrum_similarity
from jaxbil.errors import InputError
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.decomposition import decompose

SIMILAR: Sequence[Any] = ("0O", "1I", "2Z", "5S")  # a digit, then a letter
DISSIMILAR = ("0X", "1W", "3H", "7O", "4A", "6F", "8L", "9R")
_RANKS = (1, 2, 5, 10, 20, 30, 50)
_PUBLISHED_RANK = 20


class _Views:
    """One model's form, its input-basis spectrum, and the study's pixel pictures."""

    def __init__(self, model: BilinearMLP) -> None:
        embed, inner = model.embed[...], model.interaction("embed")
        self.form, self.exact = model.interaction(), decompose_through(inner, embed)[0]
        self.published = mapped_back(decompose(inner, progress=False), embed)
        self.balanced = np.concatenate([leading(self.published, sign, 5)[1] for sign in (+1, -1)], axis=1)

    def against(self, other: "_Views", measure: str, k: int) -> np.ndarray:
        a, b = getattr(self, measure), getattr(other, measure)
        return spectrum_similarity(a.truncate(min(k, a.k)), b.truncate(min(k, b.k)))

    def cosines(self, other: "_Views") -> np.ndarray:
        """[ours, theirs, 10]: for each of five positive and five negative pictures, its best |cos| among theirs."""
        return np.abs(np.nan_to_num(np.einsum("aiw,bjw->abij", self.balanced, other.balanced))).max(-1)


def similarity_tables(
    models: Mapping[tuple[str, int], BilinearMLP], digits: Sequence[str], letters: Sequence[str]
) -> tuple[dict[str, pd.DataFrame], dict[str, np.ndarray]]:
    """`models` are by source and seed. Models of one seed are compared."""
    places = {pair: (digits.index(pair[0]), letters.index(pair[1])) for pair in (*SIMILAR, *DISSIMILAR)}
    seeds = [
        seed for source, seed in models if source == "main" and {("digits", seed), ("letters", seed)} <= models.keys()
    ]
    if not seeds:
        raise InputError(
            "No seed trained on all three data sets without diverging. Lower learning_rate, and pass --overwrite."
        )
    matrices: dict[str, list[np.ndarray]] = {}
    tests, by_rank, cosines = [], [], []
    for seed in seeds:
        main, *others = (_Views(models[source, seed]) for source in ("main", "digits", "letters"))
        for name, other in zip(("digits", "letters"), others, strict=True):
            measures = {
                "exact": np.asarray(similarity(main.form, other.form)),
                "published": main.against(other, "published", _PUBLISHED_RANK),
                "cosine": main.cosines(other).mean(-1),
            }
            for measure, matrix in measures.items():
                matrices.setdefault(f"{measure}_{name}", []).append(matrix)
        tests += [{"seed": seed, "measure": measure, **_tested(matrix, places)} for measure, matrix in measures.items()]
        for measure, k in itertools.product(("exact", "published"), _RANKS):
            matrix = main.against(others[1], measure, k)
            by_rank += [
                (measure, k, "similar" if pair in SIMILAR else "dissimilar", pair, matrix[at])
                for pair, at in places.items()
            ]
        best = main.cosines(others[1])
        cosines += [
            (place + 1, *(best[places[pair]][place] for pair in ("0O", "0X"))) for place in range(best.shape[-1])
        ]
    tables = {
        "tests": pd.DataFrame(tests),
        "by_rank": pd.DataFrame(by_rank, columns=["measure", "k", "kind", "pair", "value"]),
        "cosines": pd.DataFrame(cosines, columns=["place", "0O", "0X"]),
    }
    pictures = np.stack(
        [main.balanced[places["0O"][0]], *(others[1].balanced[places[pair][1]] for pair in ("0O", "0X"))]
    )
    return tables, {
        "pictures": pictures,
        "letters": np.array(letters),
        **{name: np.stack(own) for name, own in matrices.items()},
    }


def _tested(matrix: np.ndarray, places: Mapping[str, tuple[int, int]]) -> dict[str, float]:
    similar, dissimilar = (np.array([matrix[places[pair]] for pair in pairs], float) for pairs in (SIMILAR, DISSIMILAR))
    return {
        "similar": similar.mean(),
        "dissimilar": dissimilar.mean(),
        "p_t_test": stats.ttest_ind(similar, dissimilar).pvalue,
        "p_permutation": permutation_test(matrix, [places[pair] for pair in SIMILAR]),
        **{f"rank_{pair}": 1 + np.sum(matrix[places[pair][0]] > matrix[places[pair]]) for pair in SIMILAR},
    }
