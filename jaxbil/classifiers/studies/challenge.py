"""The decomposition of each model's margin: its logit for true, less that for false."""

import dataclasses

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import decompose_through, leading
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.images import finished_members, member_table
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import effective_rank

PICTURES = ("target", "positive 1", "positive 2", "negative 1", "negative 2", "linear term")
_TRUE_MINUS_FALSE = [[-1.0, 1.0]]
_EIGENVALUES = 30


@dataclasses.dataclass(frozen=True)
class ChallengeRecord:
    """`pictures` is [regimes, PICTURES, pixels], for the first seed of each regime in `pictured`."""

    pictures: np.ndarray
    pictured: np.ndarray
    spectra: pd.DataFrame


def measure(
    trained: Trained, target: np.ndarray, test: Split, clamp: bool, progress: bool
) -> tuple[pd.DataFrame, ChallengeRecord]:
    unlike = test.x[(test.y == 0) & test.x.any(1)]
    unlike = unlike / np.linalg.norm(unlike, axis=1, keepdims=True)
    measures = {}
    spectra = []
    pictures: dict[str, np.ndarray] = {}
    for index, member, weights in finished_members(trained, progress):
        model = BilinearMLP.from_weights(weights)
        form = model.interaction("embed").compose(after=_TRUE_MINUS_FALSE)
        spectrum, input_rank = decompose_through(form, model.embed[...])
        positive, negative = (leading(spectrum, sign, 2)[1][0] for sign in (+1, -1))
        margin = np.diff(np.asarray(model(test.x)))
        measures[index] = {
            "majority": max(test.y.mean(), 1 - test.y.mean()),
            "target_cosine": abs(positive[0] @ target) / np.linalg.norm(target),
            "effective_rank_embed": effective_rank(decompose(form, progress=False))[0],
            "effective_rank_input": input_rank[0],
            "constant": np.asarray(spectrum.constant)[0],
            "decomposition_error": np.abs(spectrum(test.x) - margin).max() / np.abs(margin).max(),
            "target_cosine_control": np.abs(unlike @ positive[0]).mean() if len(unlike) else np.nan,
            "accuracy_with_noise": _accuracy_with_noise(model, test, member["noise"], clamp),
        }
        values = np.asarray(spectrum.values[0, :_EIGENVALUES])
        spectra.append(pd.DataFrame({"regime": member["regime"], "place": 1 + np.arange(len(values)), "value": values}))
        linear = np.asarray(spectrum.linear)[0]
        pictures.setdefault(member["regime"], np.stack([target, *positive[[0, -1]], *negative[[0, -1]], linear]))
    record = ChallengeRecord(
        pictures=np.stack(list(pictures.values())),
        pictured=np.array(list(pictures)),
        spectra=pd.concat(spectra, ignore_index=True),
    )
    return member_table(trained, measures), record


def _accuracy_with_noise(model: BilinearMLP, test: Split, noise: float, clamp: bool) -> float:
    """On test images that are treated as the training images were."""
    x = test.x + noise * np.random.default_rng(0).standard_normal(test.x.shape, np.float32)
    logits = np.asarray(model(x.clip(0, 1) if clamp else x))
    return float(np.mean(logits.argmax(-1) == test.y))
