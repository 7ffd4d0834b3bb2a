"""A labelled data set in memory."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """`x` is float32 [examples, inputs], with pixels in [0, 1]; `y` is int32 [examples]."""

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples. Label `i` is `classes[i]`; a row of `x` reshapes to `image_shape`.

    A table has the names of its `features`, and `x` is `(values - mean) / deviation` for the two arrays in
    `standardisation`. `notes` say what was decided in reading the data.
    """

    name: str
    train: Split = dataclasses.field(repr=False)
    test: Split = dataclasses.field(repr=False)
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    features: tuple[str, ...] | None = None
    standardisation: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the examples and labels, whatever files they came from."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
