"""Adversarial masks, built from a classifier's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_count, as_floats
from jaxbil.tensor.spectrum import Spectrum, require_spectrum


def adversarial_masks(spectrum: Spectrum, output: int, *, count: int = 10, all_outputs: bool = False) -> np.ndarray:
    """Unit masks, [count, inputs]. Mask i excites the output's i-th positive eigenvector and none of its others.

    They are columns of the pseudoinverse of the `count` top positive eigenvectors, with `all_outputs` those of
    every output together. There are fewer if the output has fewer positive eigenvalues. Either sign works.
    """
    require_spectrum(spectrum)
    if output not in range(len(spectrum.values)):
        raise InputError(f"output must be from 0 to {len(spectrum.values) - 1}; got {output!r}.")
    values, vectors = leading(spectrum, +1, as_count("count", count))
    real = values > 1e-6 * np.abs(np.asarray(spectrum.values[:, :1]))
    if not real[output].any():
        raise InputError(f"Output {output} has no positive eigenvalue in this spectrum, so no mask can raise it.")
    owners = np.broadcast_to(np.arange(len(values))[:, None], values.shape)
    used = real & (all_outputs | (owners == output))
    masks = np.linalg.pinv(vectors[used].astype(np.float64)).T[owners[used] == output]
    return masks / np.linalg.norm(masks, axis=1, keepdims=True)


def mask_effect(
    model: Callable[[Any], Any], x: Any, y: Any, mask: Any, target: int, strengths: Sequence[float] = range(6)
) -> pd.DataFrame:
    """For `x + strength * mask / |mask|`: the `accuracy`, and the share of other classes sent `to_target`.

    `model` is an `Interaction` or anything else that gives logits.
    """
    x, y = as_floats("x", x, examples=None, inputs=None), np.asarray(y)
    mask = np.asarray(as_floats("mask", mask, inputs=x.shape[1]))
    if y.shape != (len(x),):
        raise InputError(f"y must hold a label for each of the {len(x)} rows of x; got {list(y.shape)}.")
    unit, rows = mask / (np.linalg.norm(mask) or 1), []
    for strength in strengths:
        logits = np.asarray(model(x + strength * unit))
        if target not in range(logits.shape[-1]):
            raise InputError(f"target must be a class from 0 to {logits.shape[-1] - 1}; got {target!r}.")
        chosen = logits.argmax(-1)
        rows.append(
            {
                "strength": strength,
                "accuracy": np.mean(chosen == y),
                "to_target": np.mean(chosen[y != target] == target),
            }
        )
    return pd.DataFrame(rows)
