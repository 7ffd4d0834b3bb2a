"""A labelled data set in memory, and the centring of its images."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbil.tensor.arrays import as_floats

UNIT_VARIANCE = 1.0  # a `Dataset` holds pixels from 0 to 1 or standardised features, so its inputs' size is known

_AT_ONCE = 4096  # images


class Split(NamedTuple):
    """`x` is float32 [examples, inputs], with pixels in [0, 1]; `y` is int32 [examples], or float64 in a regression."""

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples. Label `i` is `classes[i]`; a row of `x` reshapes to `image_shape`.

    A table has the names of its `features`, and `x` is `(values - mean) / deviation` for the two arrays in
    `standardisation`. `notes` say what was decided in reading the data. In a regression, `classes` has only the
    target's name, and `y` is in the target's own units. A study may set `validation` examples aside from `train`.
    """

    name: str
    train: Split = dataclasses.field(repr=False)
    test: Split = dataclasses.field(repr=False)
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    features: tuple[str, ...] | None = None
    standardisation: tuple[np.ndarray, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    validation: Split | None = dataclasses.field(default=None, repr=False)

    @property
    def task(self) -> str:
        return "regression" if self.train.y.dtype.kind == "f" and len(self.classes) == 1 else "classification"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the examples and labels, whatever files they came from."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def centre_of_mass(images: Any) -> np.ndarray:
    """Grey images, [count, height, width], each shifted so that its centre of mass is at (height / 2, width / 2).

    The shift is bilinear, with zeros coming in. Blank images stay as they are.

    >>> centre_of_mass([[[1, 0], [0, 0]]]).tolist()
    [[[0.0, 0.0], [0.0, 1.0]]]
    """
    images = np.array(as_floats("images", images, count=None, height=None, width=None))
    for start in range(0, len(images), _AT_ONCE):
        some = images[start : start + _AT_ONCE]
        some[...] = _shifts(some.sum(2)) @ some @ _shifts(some.sum(1)).swapaxes(1, 2)
    return images


def centred(data: Dataset, frame: tuple[int, ...], box: tuple[int, ...] | None = None) -> Dataset:
    """The data with each image resized to `box`, by default the whole `frame`, and centred in that frame."""
    box = box or frame

    def moved(split: Split) -> Split:
        images = split.x.reshape(-1, *data.image_shape)
        if box != data.image_shape:
            images = np.asarray(jax.image.resize(images, (len(images), *box), "bilinear"))
        margins = [((outer - inner) // 2, (outer - inner + 1) // 2) for outer, inner in zip(frame, box, strict=True)]
        return Split(centre_of_mass(np.pad(images, [(0, 0), *margins])).reshape(len(images), -1), split.y)

    return dataclasses.replace(data, train=moved(data.train), test=moved(data.test), image_shape=frame)


def _shifts(profiles: np.ndarray) -> np.ndarray:
    """For each profile of mass along one axis, the matrix that moves its centre to the middle."""
    places, mass = np.arange(profiles.shape[1], dtype=profiles.dtype), profiles.sum(1)
    shift = np.where(mass > 0, len(places) / 2 - profiles @ places / np.where(mass > 0, mass, 1), 0)
    return np.maximum(0, 1 - np.abs(places[:, None] - places - shift[:, None, None]))
