"""From examples as they were stored to a `Dataset`: scaled, split, and with numbered classes."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets.assemble_labels import check_classes, numbered
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.errors import DataError

_TEST_SHARE = 0.2
_RARE = (0.01, 0.25)  # levels of how often a table is expected to hold a row, were its columns independent


class Part(NamedTuple):
    """Inputs and their labels, which may be text. `origin` names them in an error."""

    x: Any
    y: Any
    origin: str


@dataclasses.dataclass(frozen=True)
class Examples:
    """Inputs are [examples, features] if there are `features`, and otherwise images, flat or not."""

    train: Part
    test: Part | None = None
    features: Sequence[str] | None = None
    classes: Sequence[str] | None = None  # the names of labels 0, 1, ...
    notes: Sequence[str] = ()


def assemble(name: str, examples: Examples) -> Dataset:
    parts = [_checked(part) for part in (examples.train, examples.test) if part is not None]
    origin = parts[0].origin
    notes = list(examples.notes)
    if parts[0].x.shape[1:] != parts[-1].x.shape[1:]:
        raise DataError(
            f"{origin} has {parts[0].x.shape[1:]} pixels or features but {parts[-1].origin} "
            f"{parts[-1].x.shape[1:]}. Use files of one data set."
        )
    classes, labels = numbered([part.y for part in parts], [part.origin for part in parts], examples.classes)
    inputs = [part.x for part in parts]
    features = examples.features
    if features is None and inputs[0].ndim == 2 and not flat_images(inputs[0]):
        features = [f"x{column}" for column in range(inputs[0].shape[1])]
    if examples.classes is None:
        notes += check_classes(classes, labels[0], origin, is_table=features is not None)
    if features is None:
        inputs = _as_pixels(inputs, origin, notes)
    if len(parts) == 1:
        held = _test_rows(inputs[0], labels[0], origin, notes, is_table=features is not None)
        inputs = [inputs[0][~held], inputs[0][held]]
        labels = [labels[0][~held], labels[0][held]]
        notes.append(
            f"It has no test split, so a fifth of each class was held out, with seed 0: {held.sum():,} examples."
        )
    standardisation = None
    if features is not None:
        standardisation = _standardisation(inputs[0], features, origin)
        mean, deviation = standardisation
        inputs = [(x - mean) / deviation for x in inputs]
    train, test = (
        Split(np.ascontiguousarray(x.reshape(len(x), -1), np.float32), y) for x, y in zip(inputs, labels, strict=True)
    )
    return Dataset(
        name,
        train,
        test,
        classes,
        inputs[0].shape[1:],
        tuple(features) if features else None,
        standardisation,
        tuple(notes),
    )


def held_out(labels: np.ndarray, share: float, origin: str) -> np.ndarray:
    """A seeded mask over that share of each class, which leaves every class an example."""
    held = np.zeros(len(labels), bool)
    order = np.random.default_rng(0).permutation(len(labels))
    for label in np.unique(labels):
        members = order[labels[order] == label]
        count = max(1, round(share * len(members)))
        held[members[: min(len(members) - 1, count)]] = True
    if not held.any():
        raise DataError(f"{origin} has one example of each class, so none can be held out. Are those the labels?")
    return held


def _test_rows(x: np.ndarray, labels: np.ndarray, origin: str, notes: list[str], is_table: bool) -> np.ndarray:
    """As `held_out`, but never a copy of a training example, which would test the model's memory."""
    held = held_out(labels, _TEST_SHARE, origin)
    rows = np.arange(len(x))
    keys = np.fromiter((hash((row.tobytes(), label)) for row, label in zip(x, labels.tolist(), strict=True)), np.int64)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    original = firsts[groups]
    if is_table and (original != rows).any():
        expected = _expected_counts(x)
        is_copied = np.zeros(len(x), bool)
        for is_rare in (expected < level for level in _RARE):
            # Among many rare rows a few meet by chance, too: about half of this sum.
            if np.sum(is_rare & (original != rows)) > 2 * expected[is_rare].sum():
                is_copied = is_rare
        original = np.where(is_copied, original, rows)
    if (held == held[original]).all():
        return held
    is_original = original == rows
    held[is_original] = held_out(labels[is_original], _TEST_SHARE, f"Apart from its copies, {origin}")
    notes.append(f"{np.sum(~is_original):,} of its examples are copies, and each went to the split of its original.")
    return held[original]


def _expected_counts(x: np.ndarray) -> np.ndarray:
    """How often each row would occur if the columns were independent. Columns of few values repeat rows honestly."""
    expected = np.full(len(x), float(len(x)))
    is_open = np.ones(len(x), bool)
    for column in x.T:
        # The categories of one column exclude each other: once a row has one, its other zeros are certain.
        is_open |= column[~is_open].any()
        _, places, counts = np.unique(column[is_open], return_inverse=True, return_counts=True)
        expected[is_open] *= counts[places] / len(places)
        is_open &= column == 0
    return expected


def _standardisation(x: np.ndarray, features: Sequence[str], origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and deviation. A constant feature has the deviation 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean = x.mean(0, dtype=np.float64)
        deviation = x.std(0, dtype=np.float64)
    varies = x.max(0) > x.min(0)  # their difference may overflow
    deviation = np.where(varies, deviation, 1)
    if (extreme := np.flatnonzero(~np.isfinite(mean + deviation) | (deviation == 0))).size:
        values = x[:, extreme[0]]
        raise DataError(
            f"The feature {features[extreme[0]]!r} in {origin} runs from {values.min():g} to {values.max():g}, "
            "which is too large or too small to standardise. Rescale it."
        )
    return mean, deviation


def _checked(part: Part) -> Part:
    try:
        x = _as_array(part.x)
        y = np.asarray(part.y)
    except (TypeError, ValueError) as error:
        raise DataError(f"{part.origin} is not a regular array ({error}). Give all examples one shape.") from error
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or not x.size:
        raise DataError(
            f"{part.origin} must hold numbers as [examples, features] or [examples, height, width], with or "
            f"without channels; got {x.dtype} of {list(x.shape)}."
        )
    if y.shape != (len(x),):
        count = f"{len(y):,} labels" if y.ndim == 1 else f"labels of shape {list(y.shape)}"
        raise DataError(f"{part.origin} has {len(x):,} examples but {count}. Give one label each, not one-hot rows.")
    for what, array in (("example", x), ("label", y)):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(array))[0].tolist()
            raise DataError(
                f"{part.origin} has a missing or infinite value in {what} {place[0]}, at {place}. Fill or drop it."
            )
    return Part(x.astype(np.uint8) if x.dtype.kind == "b" else x, y, part.origin)


def _as_array(values: Any) -> np.ndarray:
    """A DataFrame of mixed or nullable numbers gives an array of objects, which is turned into floats."""
    array = np.asarray(values)
    if array.dtype != object:
        return array
    filled = np.where(pd.isna(array), np.nan, array)
    is_numeric = all(isinstance(value, numbers.Real | np.bool_) for value in filled.flat)
    return filled.astype(np.float64) if is_numeric else array


def flat_images(x: np.ndarray) -> bool:
    """Rows without names are taken for square images from 8 x 8 up, if their values can be pixels."""
    side = math.isqrt(x.shape[1])
    return (
        side >= 8
        and side**2 == x.shape[1]
        and x.min() >= 0
        and (x.max() <= 1 or (x.max() <= 255 and not (x % 1).any()))
    )


def _as_pixels(inputs: list[np.ndarray], origin: str, notes: list[str]) -> list[np.ndarray]:
    """[examples, height, width] or [examples, height, width, 3], from 0 to 1."""
    shape = inputs[0].shape[1:]
    if len(shape) == 1:
        notes.append(f"Its rows of {shape[0]} values were taken for square images.")
        inputs = [x.reshape(len(x), math.isqrt(shape[0]), -1) for x in inputs]
    elif len(shape) == 3:
        if shape[2] not in (1, 3, 4) and shape[0] not in (1, 3, 4):
            raise DataError(f"{origin} has images of {list(shape)}. Give 1, 3 or 4 channels, first or last.")
        inputs = [x if shape[2] in (1, 3, 4) else np.moveaxis(x, 1, -1) for x in inputs]
        inputs = [x[..., 0] if x.shape[-1] == 1 else x for x in inputs]
    low = float(inputs[0].min())
    high = float(inputs[0].max())
    test_high = float(inputs[-1].max())
    if low == high:
        raise DataError(f"Every pixel in {origin} is {low:g}. Check how the images were saved.")
    if low >= 0 and not high / 20 < test_high < 20 * high:
        raise DataError(f"The pixels in {origin} reach {high:g}, and the test pixels {test_high:g}. Scale both alike.")
    white = 1 if low < 0 or high <= 1 else 255 if 128 <= high <= 255 else high
    if low < 0:
        notes.append("Its pixels go below zero, so they were taken to be scaled already.")
    elif white not in (1, 255):
        notes.append(f"Its pixels were divided by the largest, {white:g}.")
    scaled = [np.divide(x, white, dtype=np.float32) for x in inputs]
    return [x[..., :3] * x[..., 3:] + 1 - x[..., 3:] if x.shape[3:] == (4,) else x for x in scaled]  # on white
