"""Eigenvectors drawn as images."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.classifiers.analyses.predictions import Explanation
from jaxbil.errors import InputError
from jaxbil.report.drawing import KEY_INCHES, SIGNED, Figure, short_labels, show_signed, signed_key, verbatim
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_CLASSES_A_ROW = 10
_NAME_WIDTH = 9  # the characters that fit above an image
_LONGEST_NAME = 3 * _NAME_WIDTH


def eigenvectors(
    spectrum: Spectrum,
    *,
    image_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    count: int = 2,
) -> Figure:
    """A column per class, with its `count` leading positive and negative eigenvectors and their eigenvalues.

    `spectrum` must be in the input basis. Images are taken to be square unless `image_shape` says otherwise.
    After every ten classes, the columns start again underneath.
    In a metric, the pictures are the vectors that read an input, and a caption says so.
    """
    require_spectrum(spectrum)
    outputs, _, inputs = spectrum.vectors.shape
    shape, names = _shape(image_shape, inputs), _names(classes, outputs)
    count = min(as_count("count", count), spectrum.k)
    headings = [verbatim(textwrap.fill(name, _NAME_WIDTH)) for name in short_labels(names, _LONGEST_NAME)]
    columns = min(outputs, _CLASSES_A_ROW)
    blocks = math.ceil(outputs / columns)
    figure = Figure(max(columns + 0.4, KEY_INCHES), blocks * (2.36 * count + 0.3) + 0.3)
    grid = figure.add_gridspec(blocks * 2 * count, columns)
    for first_row, sign, word in ((0, +1, "positive"), (count, -1, "negative")):
        values, vectors = leading(spectrum, sign, count)
        for (output, place), value in np.ndenumerate(values):
            block, column = divmod(output, columns)
            axes = figure.add_subplot(grid[block * 2 * count + first_row + place, column])
            show_signed(axes, vectors[output, place].reshape(shape), "none" if np.isnan(value) else f"{value:+.3g}")
            if column == 0:
                axes.set_ylabel(f"{word} {place + 1}", fontsize=9)
            if first_row + place == 0:
                axes.annotate(
                    headings[output],
                    (0.5, 1),
                    (0, 16),
                    "axes fraction",
                    "offset points",
                    ha="center",
                    weight="bold",
                )
    signed_key(figure, shape)
    if spectrum.duals is not None:
        figure.suptitle("Eigenpairs in a metric", fontsize=9)
    return figure


def explanation(
    explained: Explanation,
    *,
    image_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    label: int | None = None,
) -> Figure:
    """An input, and the terms behind the predicted class and its rival.

    The rival is the true class `label` if the prediction is wrong, and otherwise the runner-up.
    """
    if not isinstance(explained, Explanation):
        raise InputError(f"Expected an Explanation; got {type(explained).__name__}. Pass explain(spectrum, x).")
    outputs, k, inputs = explained.vectors.shape
    shape, names = _shape(image_shape, inputs), _names(classes, outputs)
    if label is not None and label not in range(outputs):
        raise InputError(f"label must be from 0 to {outputs - 1}; got {label!r}.")
    names = [verbatim(name) for name in short_labels(names, 14)]
    rivals = np.argsort(-explained.logits, kind="stable")[:2].tolist()
    roles = ["Predicted", "Runner-up"]
    if label is not None and label != rivals[0]:
        rivals[1], roles[1] = int(label), "True class"

    figure = Figure(4.8 + 1.3 * k, 3.7)
    grid = figure.add_gridspec(len(rivals), k + 2, width_ratios=[1.4, 2.2, *[1] * k])
    source = figure.add_subplot(grid[:, 0])
    source.imshow(
        explained.x.reshape(shape).clip(*((0, 1) if shape[2:] else (-np.inf, np.inf))),
        cmap="gray_r",
        interpolation="nearest",
    )
    source.set(title="Input" if label is None else f"Input: {names[int(label)]}", xticks=[], yticks=[])
    bars = None
    for row, (output, role) in enumerate(zip(rivals, roles, strict=False)):
        terms = [*explained.terms[output], explained.rest[output]]
        bars = figure.add_subplot(grid[row, 1], sharey=bars)
        shades = [SIGNED(0.85 if term > 0 else 0.15) for term in terms]
        bars.bar([*(str(place + 1) for place in range(k)), "rest"], terms, color=shades)
        bars.axhline(0, color="black", linewidth=0.6)
        bars.set_title(f"{role}: {names[output]}, logit {explained.logits[output]:z.2f}", fontsize=10)
        bars.spines[["top", "right"]].set_visible(False)
        for place, vector in enumerate(explained.vectors[output]):
            axes = figure.add_subplot(grid[row, place + 2])
            show_signed(axes, vector.reshape(shape), f"{place + 1}: {terms[place]:+z.2f}")
    signed_key(figure, shape)
    return figure


def _shape(image_shape: Sequence[int] | None, inputs: int) -> tuple[int, ...]:
    shape = (math.isqrt(inputs),) * 2 if image_shape is None else tuple(image_shape)
    if len(shape) < 2 or shape[2:] not in ((), (3,)) or math.prod(shape) != inputs:
        raise InputError(
            f"{inputs} inputs do not make an image of {list(shape)}. Pass image_shape=(height, width), "
            "and decompose in the input basis."
        )
    return shape


def _names(classes: Sequence[str] | None, outputs: int) -> list[str]:
    if classes is not None and len(classes) != outputs:
        raise InputError(f"classes must name all {outputs} outputs; got {len(classes)} names.")
    return [str(name) for name in (range(outputs) if classes is None else classes)]
