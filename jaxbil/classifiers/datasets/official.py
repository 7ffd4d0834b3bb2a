"""Recognising USPS and EMNIST by what they hold.

Honest copies differ in order, rounding and smoothing, so no checksum can tell them from other data.
"""

import dataclasses
import string
from collections.abc import Mapping, Sequence

import numpy as np

from jaxbil.classifiers.datasets.dataset import Dataset, Split

# In per cent of full ink. USPS lies within 2 of its table, and within 3 if smoothed as LIBSVM's copy is.
_INK_TOLERANCE = 5


@dataclasses.dataclass(frozen=True)
class Official:
    """A data set of square grey images.

    Attributes:
        train_counts, test_counts: the images of each class.
        ink: by class, the mean pixel in per cent of each quarter: top left, top right, bottom left, bottom right.
    """

    title: str
    side: int
    classes: tuple[str, ...]
    train_counts: Sequence[int]
    test_counts: Sequence[int]
    ink: Mapping[str, Sequence[int]]

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(self.train_counts), sum(self.test_counts)


OFFICIAL: Mapping[str, Official] = {
    "usps": Official(
        title="USPS",
        side=16,
        classes=tuple(string.digits),
        train_counts=(1194, 1005, 731, 658, 652, 556, 664, 645, 542, 644),
        test_counts=(359, 264, 198, 166, 200, 160, 170, 147, 166, 177),
        ink={
            "0": (37, 32, 38, 37),
            "1": (15, 15, 16, 15),
            "2": (22, 22, 38, 30),
            "3": (24, 36, 22, 34),
            "4": (22, 25, 17, 25),
            "5": (31, 28, 24, 35),
            "6": (20, 10, 38, 34),
            "7": (21, 36, 9, 20),
            "8": (31, 30, 29, 25),
            "9": (27, 33, 10, 20),
        },
    ),
    # The ink is that of 10,000 of its images.
    "emnist_digits": Official(
        title="EMNIST Digits",
        side=28,
        classes=tuple(string.digits),
        train_counts=10 * (24_000,),
        test_counts=10 * (4000,),
        ink={
            "0": (18, 24, 26, 19),
            "1": (4, 15, 14, 6),
            "2": (12, 19, 26, 21),
            "3": (13, 26, 15, 21),
            "4": (16, 18, 16, 15),
            "5": (19, 17, 20, 13),
            "6": (13, 9, 28, 23),
            "7": (15, 25, 10, 11),
            "8": (20, 23, 25, 12),
            "9": (20, 25, 10, 12),
        },
    ),
    # The ink is that of 14,800 of its images, among which are none of T to Z.
    "emnist_letters": Official(
        title="EMNIST Letters",
        side=28,
        classes=tuple(string.ascii_uppercase),
        train_counts=26 * (4800,),
        test_counts=26 * (800,),
        ink={
            "A": (16, 20, 23, 22),
            "B": (16, 16, 24, 21),
            "C": (19, 15, 24, 15),
            "D": (8, 18, 23, 21),
            "E": (23, 22, 27, 15),
            "F": (14, 17, 20, 7),
            "G": (17, 19, 19, 20),
            "H": (12, 11, 20, 18),
            "I": (7, 14, 14, 9),
            "J": (7, 17, 15, 14),
            "K": (18, 14, 24, 14),
            "L": (7, 11, 17, 8),
            "M": (19, 20, 16, 15),
            "N": (19, 19, 21, 18),
            "O": (19, 25, 27, 20),
            "P": (18, 23, 20, 4),
            "Q": (19, 21, 17, 20),
            "R": (22, 20, 23, 6),
            "S": (18, 19, 18, 23),
        },
    ),
}


def why_not_official(name: str, data: Dataset) -> str | None:
    """A clause that says how `data` differs from the `OFFICIAL` set of that name, or None if it does not."""
    official = OFFICIAL[name]
    sizes = (len(data.train.y), len(data.test.y))
    if sizes != official.sizes:
        return "it has {:,} training and {:,} test images, not {:,} and {:,}".format(*sizes, *official.sizes)
    if data.image_shape != (official.side, official.side):
        return f"its images are not grey ones of {official.side} x {official.side} pixels"
    if data.classes != official.classes:
        return f"its classes are not {official.classes[0]} to {official.classes[-1]}"
    splits = {"training": (data.train, official.train_counts), "test": (data.test, official.test_counts)}
    for kind, (split, counts) in splits.items():
        if not np.array_equal(np.bincount(split.y), counts):
            return f"its classes have other numbers of {kind} images"
        if (label := _class_with_other_ink(official, split)) is not None:
            return f"its {kind} images of {label} look different, as they would if turned, rescaled or mislabelled"
    return None


def _class_with_other_ink(official: Official, split: Split) -> str | None:
    half = official.side // 2
    for label, expected in official.ink.items():
        mean_image = split.x[split.y == official.classes.index(label)].mean(0, np.float64)
        ink = 100 * mean_image.reshape(2, half, 2, half).mean((1, 3)).ravel()
        if np.abs(ink - expected).max() > _INK_TOLERANCE:
            return label
    return None
