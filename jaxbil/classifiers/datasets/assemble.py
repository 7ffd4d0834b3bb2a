"""From examples as they were stored to a `Dataset`: scaled, split, and with numbered classes."""

import dataclasses
import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.errors import DataError
from jaxbil.storage.csv_tables import LONGEST_CELL
from jaxbil.storage.data_files import check_spellings

_TEST_SHARE = 0.2
_RARE = (0.01, 0.25)  # levels of how often a table is expected to hold a row, were its columns independent

_AS_REGRESSION = "To predict a number, set --config.task=regression (for `jaxbil info`, --task regression)."
_FEWEST_SUMMED = 10  # among fewer numbers, one may be the sum of the others by chance
_MOST_SUMMARIES = 4  # in rows next to one another, such as a total and an average
_MOST_CLASSES = 1000
_MISSING = ("na", "nan", "null")  # in any case, where the other labels are numbers
_MOST_FRACTIONS = 10  # as in ratings by half stars
_MOST_LEVELS = 20  # of whole numbers that are classes, whatever they count
_QUANTITY = re.compile(r"[$€£¥]?\s?(?P<number>[-+]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e-\d+)?)(?P<unit>\D*)")
_IN_THOUSANDS = re.compile(r"\d,\d{3}[.,]\d")
_SUMMARY = re.compile(r"(grand |sub-?)?totals?:?|sum|mean|average|median|count", re.IGNORECASE)
_LEADING_ZEROS = re.compile(r"\s*[-+]?(0*)\d")


class RawSplit(NamedTuple):
    """Inputs and their labels, which may be text. `origin` names them in an error."""

    x: Any
    y: Any
    origin: str


@dataclasses.dataclass(frozen=True)
class Examples:
    """What a reader returns. `splits` has the training examples, and then the test examples if there are any.

    Inputs are [examples, features] if there are `features`, and otherwise images, flat or not.
    """

    splits: Sequence[RawSplit]
    features: Sequence[str] | None = None
    classes: Sequence[str] | None = None  # the names of labels 0, 1, ...
    notes: Sequence[str] = ()
    target: str | None = None  # in a regression, the name of the numbers that stand in for labels


def assemble(name: str, examples: Examples) -> Dataset:
    splits = [_checked(split) for split in examples.splits]
    origin = splits[0].origin
    notes = list(examples.notes)
    if splits[0].x.shape[1:] != splits[-1].x.shape[1:]:
        raise DataError(
            f"{origin} has {splits[0].x.shape[1:]} pixels or features but {splits[-1].origin} "
            f"{splits[-1].x.shape[1:]}. Use files of one data set."
        )
    if examples.target is None:
        origins = [split.origin for split in splits]
        classes, labels = _numbered_labels([split.y for split in splits], origins, examples.classes)
    else:
        classes, labels = (examples.target,), _targets(splits)
    inputs = [split.x for split in splits]
    features = examples.features
    if features is None and inputs[0].ndim == 2 and (examples.target or not flat_images(inputs[0])):
        features = [f"x{column}" for column in range(inputs[0].shape[1])]
    if examples.classes is None and examples.target is None:
        notes += _check_classes(classes, labels[0], origin, is_table=features is not None)
    if features is None:
        inputs = _as_pixels(inputs, origin, notes)
    if len(splits) == 1:
        held = _rows_to_hold_out(inputs[0], labels[0], _TEST_SHARE, origin, notes, is_table=features is not None)
        inputs = [inputs[0][~held], inputs[0][held]]
        labels = [labels[0][~held], labels[0][held]]
        whole = "its rows" if examples.target else "each class"
        notes.append(f"It has no test split, so a fifth of {whole} was held out, with seed 0: {held.sum():,} examples.")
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


def with_validation(data: Dataset, share: float) -> Dataset:
    """The data with that share of its training examples set aside, in the way that a test split is."""
    if not share:
        return data
    x, y = data.train
    held = _rows_to_hold_out(x, y, share, data.name, [], is_table=bool(data.features))
    return dataclasses.replace(data, train=Split(x[~held], y[~held]), validation=Split(x[held], y[held]))


def split_paths(folder: Path, train: Sequence[str], test: Sequence[str]) -> list[Path]:
    """The training split's file or folder, and the test split's if there is one, from the names that may be theirs."""
    for names in (train, test):
        if len(names) > 1:
            raise DataError(f"{folder} has {' and '.join(names[:5])} for one split. Keep one of them there.")
    return [folder / name for name in (*train, *test)]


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


def _rows_to_hold_out(
    x: np.ndarray, labels: np.ndarray, share: float, origin: str, notes: list[str], is_table: bool
) -> np.ndarray:
    """As `held_out`, but never a copy of a training example, which would test the model's memory."""
    is_target = labels.dtype.kind == "f"
    classes = np.zeros(len(labels)) if is_target else labels
    held = held_out(classes, share, origin)
    rows = np.arange(len(x))
    keys = np.fromiter((hash((row.tobytes(), label)) for row, label in zip(x, labels.tolist(), strict=True)), np.int64)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    original = firsts[groups]
    if is_table and (original != rows).any():
        expected = _expected_counts(np.column_stack([x, labels]) if is_target else x)
        is_copied = np.zeros(len(x), bool)
        for is_rare in (expected < level for level in _RARE):
            # Among many rare rows a few meet by chance, too: about half of this sum.
            if np.sum(is_rare & (original != rows)) > 2 * expected[is_rare].sum():
                is_copied = is_rare
        original = np.where(is_copied, original, rows)
    if (held == held[original]).all():
        return held
    is_original = original == rows
    held[is_original] = held_out(classes[is_original], share, f"Apart from its copies, {origin}")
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


def _checked(split: RawSplit) -> RawSplit:
    try:
        x = _as_array(split.x)
        y = np.asarray(split.y)
    except (TypeError, ValueError) as error:
        raise DataError(f"{split.origin} is not a regular array ({error}). Give all examples one shape.") from error
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or not x.size:
        raise DataError(
            f"{split.origin} must hold numbers as [examples, features] or [examples, height, width], with or "
            f"without channels; got {x.dtype} of {list(x.shape)}."
        )
    if y.shape != (len(x),):
        count = f"{len(y):,} labels" if y.ndim == 1 else f"labels of shape {list(y.shape)}"
        raise DataError(f"{split.origin} has {len(x):,} examples but {count}. Give one label each, not one-hot rows.")
    for what, array in (("example", x), ("label", y)):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(array))[0].tolist()
            raise DataError(
                f"{split.origin} has a missing or infinite value in {what} {place[0]}, at {place}. Fill or drop it."
            )
    return RawSplit(x.astype(np.uint8) if x.dtype.kind == "b" else x, y, split.origin)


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


def _targets(splits: Sequence[RawSplit]) -> list[np.ndarray]:
    origin = splits[0].origin
    if splits[0].x.ndim != 2:
        raise DataError(f"{origin} holds images, and regression is for tables. Give a row of features for each.")
    targets = [_as_array(split.y) for split in splits]
    for y, split in zip(targets, splits, strict=True):
        if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
            raise DataError(f"A regression needs a number as the target of each row in {split.origin}. Give numbers.")
        if (row := _row_of_totals(split.x, y)) is not None:
            raise DataError(
                f"Row {row + 1:,} of {len(y):,} in {split.origin} has the target {y[row]:g}, which sums up the others. "
                "Remove all rows of totals and averages, or if it is no total, move it."
            )
    if targets[0].min() == targets[0].max():
        raise DataError(f"Every target in {origin} is {targets[0][0]:g}, which leaves nothing to predict. Check it.")
    return [y.astype(np.float64) for y in targets]


def _row_of_totals(x: np.ndarray, y: np.ndarray, fewest: int = _FEWEST_SUMMED) -> int | None:
    """One whose target is the sum of all on one side of it, as in a total or a first subtotal.

    Other summaries may lie between. Away from the table's ends, a feature must add up as well. A sum of under `fewest`
    rows counts only if further subtotals make up that number.
    """
    for order, gap in itertools.product((np.arange(len(y)), np.arange(len(y))[::-1]), range(1, _MOST_SUMMARIES + 1)):
        targets = y[order].astype(np.float64)
        is_sum = np.isclose(targets[gap:], targets.cumsum()[:-gap], rtol=1e-4, atol=0) & (targets[gap:] != 0)
        lacking = fewest - (targets != 0).cumsum()[:-gap]
        # Small whole numbers meet their sum by chance, but hardly in a value that no other row has.
        if gap == 1 and (is_sum & (lacking <= 0))[-1:].any() and targets[-1] not in targets[:-1]:
            return int(order[-1])
        for last in np.flatnonzero(is_sum & (abs(targets[gap:]) > np.maximum.accumulate(abs(targets))[:-gap])):
            summed, row, rest = x[order[: last + 1]], order[last + gap], order[last + gap + 1 :]
            adds_up = np.isclose(x[row], summed.sum(0, np.float64), rtol=1e-3) & (abs(x[row]) > abs(summed).max(0))
            if lacking[last] <= 0 and (adds_up.any() or len(rest) < _MOST_SUMMARIES):
                return int(row)
            if gap == 1 and adds_up.any() and _row_of_totals(x[rest][:, adds_up], y[rest], lacking[last]) is not None:
                return int(row)
    return None


def _numbered_labels(
    labels: Sequence[np.ndarray], origins: Sequence[str], names: Sequence[str] | None
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Class names, and each split's labels as their numbers. Labels that are all numbers sort as numbers."""
    codes, distinct = zip(*map(_factorized, labels, origins), strict=True)
    labels = _comparable(list(distinct), origins[0])
    known = np.unique(labels[0]) if names is None else np.arange(len(names))
    if names is None and len(known) > min(_MOST_CLASSES, max(_MOST_LEVELS, len(codes[0]) // 2)):
        raise _too_many(origins[0], len(known), len(codes[0]))
    for origin, y in zip(origins, labels, strict=True):
        if (unknown := np.setdiff1d(y, known)).size:
            raise DataError(
                f"{origin} has the label {_spelt(unknown[0].item())}, which is not among the classes "
                f"{', '.join(map(_spelt, known.tolist()))}. Use files of one data set."
            )
    classes = tuple(names or map(_spelt, known.tolist()))
    return classes, [np.searchsorted(known, y).astype(np.int32)[rows] for y, rows in zip(labels, codes, strict=True)]


def _check_classes(classes: Sequence[str], y: np.ndarray, origin: str, is_table: bool) -> list[str]:
    """Refuse labels that are not what they would be taken for. Returns a note on classes of one example."""
    counts = np.bincount(y, minlength=len(classes))
    check_spellings(classes, origin)
    if _is_measurement(classes, counts, is_table):
        raise DataError(
            f"The labels in {origin} seem to be a measurement: {len(classes):,} different numbers, such as "
            f"{', '.join(classes[:3])} and {classes[-1]}. {_AS_REGRESSION} If they do name classes, put a letter "
            "before each."
        )
    single = [name for name, count in zip(classes, counts, strict=True) if count == 1]
    if is_table and (summary := next(filter(_SUMMARY.fullmatch, single), None)):
        raise DataError(f"{origin} has one row labelled {summary!r}, which seems to sum up the others. Remove it.")
    return [f"The classes {single[:10]} have one example each, as a typing slip would."] if single else []


def _is_measurement(classes: Sequence[str], counts: np.ndarray, is_table: bool) -> bool:
    """Many fractions are. So are a table's many whole numbers, unless they are laid out as class numbers or codes."""
    if len(classes) > _MOST_FRACTIONS and any(map(_IN_THOUSANDS.search, classes)):
        return True
    found = [match for name in classes if (match := _QUANTITY.fullmatch(name))]
    if len(found) < 0.9 * len(classes) or len({match["unit"] for match in found}) > 1:
        return False
    values = np.unique([float(match["number"].replace(",", ".")) for match in found])
    if (values % 1).any():
        return len(values) > _MOST_FRACTIONS
    if not is_table or len(values) <= _MOST_LEVELS or (counts.min() > 1 and np.ptp(counts) <= 1):
        return False
    places = 1 + np.ptp(values) / np.gcd.reduce(np.diff(values).astype(np.int64))
    if values[0] in (0, 1) and values[1] - values[0] == 1:
        # A count thins out and leaves gaps. The sizes of classes, unlike a measurement's, do not follow a curve.
        is_curve = counts.max() > 3 * counts.min() and np.mean(np.diff(counts) ** 2) < 0.6 * counts.var()
        return bool(is_curve or (places > len(values) + 1 and counts.min() == 1))
    return bool(places < 3 * len(values) or np.median(counts) <= 2)


def _too_many(origin: str, count: int, examples: int) -> DataError:
    return DataError(
        f"{origin} has {count:,} different labels in {examples:,} examples. Labels name classes, at most "
        f"{_MOST_CLASSES:,}. {_AS_REGRESSION}"
    )


def _spelt(label: Any) -> str:
    return label if isinstance(label, str) else f"{label:.15g}"


def _factorized(y: np.ndarray, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Each example's place among the distinct labels, and those labels, as numbers or as text."""
    if (missing := np.flatnonzero(pd.isna(y))).size:
        raise DataError(f"{origin} has a missing label in example {missing[0]}. Fill or drop it.")
    is_numeric = y.dtype.kind in "iuf"
    codes, distinct = np.unique(y, return_inverse=True)[::-1] if is_numeric else pd.factorize(_texts(y))
    if len(distinct) > 10 * _MOST_CLASSES:  # a class may have several spellings
        raise _too_many(origin, len(distinct), len(y))
    if is_numeric:
        return codes, distinct
    if max(map(len, distinct)) > LONGEST_CELL:
        raise DataError(f"{origin} has a label of more than {LONGEST_CELL:,} characters. Give each class a short name.")
    return codes, np.array([unicodedata.normalize("NFC", text) for text in distinct])


def _texts(y: np.ndarray) -> np.ndarray:
    """As objects, since an array of text would pad every label to the length of the longest."""
    texts = [
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label) for label in y.tolist()
    ]
    return np.array(texts, object)


def _comparable(labels: list[np.ndarray], origin: str) -> list[np.ndarray]:
    """As numbers if all are, unless that would merge two that were written apart."""
    spellings = [np.unique(y).astype(str) for y in labels]
    texts = np.unique(np.concatenate(spellings))
    values = pd.to_numeric(pd.Series(texts, index=texts), errors="coerce").replace([np.inf, -np.inf], np.nan)
    words = texts[values.isna()].tolist()
    if len(words) == 1 and len(texts) > 1 and words[0].lower() in _MISSING:
        raise DataError(f"{origin} has the missing label {words[0]} among its numbers. Fill or drop those rows.")
    as_text = bool(words) or _would_merge(values.astype(np.float64), spellings)
    return [y.astype(str if as_text else np.float64) for y in labels]


def _would_merge(values: pd.Series, spellings: Sequence[np.ndarray]) -> bool:
    """`values` is indexed by the labels' texts, and `spellings` has those of each split. 1 and 1.0 are one class."""
    if values[values % 1 != 0].duplicated().any():  # 1.1 and 1.10
        return True
    if values.map(_spelt).nunique() < values.nunique() or values[values.abs() >= 2**53].duplicated().any():
        return True  # codes too long for a float
    for texts in spellings:  # 01 and 1
        in_split = values.loc[texts]
        padded = {(value, _leading_zeros(text)) for text, value in in_split.items()}
        if len(padded) > in_split.nunique():
            return True
    return False


def _leading_zeros(text: str) -> int:
    match = _LEADING_ZEROS.match(text)
    return len(match[1]) if match else 0
