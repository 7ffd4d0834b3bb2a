"""Eigenvectors drawn as images."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np

from jaxbil.classifiers.analyses.eigenvectors import leading
from jaxbil.classifiers.analyses.predictions import Explanation
from jaxbil.errors import InputError
from jaxbil.report.drawing import SIGNED, Figure, Sheet, short_labels, verbatim
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.spectrum import Spectrum, require_spectrum

_CLASSES_A_ROW = 10
_NAME_WIDTH = 9  # the characters that fit above an image
_LONGEST_NAME = 3 * _NAME_WIDTH
_SIDE, _ROW = 0.94, 1.18  # inches of an eigenvector, and with its title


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
    top = 0.25 * (spectrum.duals is not None)
    headroom = 0.3 + 0.17 * max(heading.count("\n") + 1 for heading in headings)
    block_height = headroom + 2 * count * _ROW - 0.15
    sheet = Sheet(columns + 0.35, top + math.ceil(outputs / columns) * block_height, shape)
    left = (sheet.get_figwidth() - columns + 0.3) / 2
    for first_row, sign, word in ((0, +1, "positive"), (count, -1, "negative")):
        values, vectors = leading(spectrum, sign, count)
        for (output, place), value in np.ndenumerate(values):
            block, column = divmod(output, columns)
            x, y = left + column, top + block * block_height + headroom + (first_row + place) * _ROW
            title = "none" if np.isnan(value) else f"{value:+.3g}"
            sheet.paste_signed(x, y, _SIDE, vectors[output, place].reshape(shape), title)
            if column == 0:
                sheet.write(x - 0.12, y + _SIDE / 2, f"{word} {place + 1}", rotation=90, va="center")
            if first_row + place == 0:
                sheet.write(x + _SIDE / 2, y - 0.21, headings[output], fontsize=10, weight="bold")
    if spectrum.duals is not None:
        sheet.suptitle("Eigenpairs in a metric", fontsize=9)
    return sheet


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

    sheet = Sheet(4.9 + 1.28 * k, 3.4, shape)
    pixels = explained.x.reshape(shape)
    sheet.paste(0.1, 0.9, 1.6, pixels.clip(0, 1) if shape[2:] else pixels, framed=True)
    sheet.write(0.9, 0.85, "Input" if label is None else f"Input: {names[int(label)]}", fontsize=11)
    terms = np.column_stack([explained.terms, explained.rest])[rivals]
    lowest, highest = min(terms.min(), 0), max(terms.max(), 0)
    inches = 0.95 / (highest - lowest or 1)  # of a bar, for a term of 1
    for row, (output, role) in enumerate(zip(rivals, roles, strict=False)):
        top = 0.27 + 1.7 * row
        sheet.write(3.3, top - 0.04, f"{role}: {names[output]}, logit {explained.logits[output]:z.2f}", fontsize=10)
        _draw_bars(sheet, terms[row], top + 0.18 + highest * inches, inches, top + 1.35)
        for place, vector in enumerate(explained.vectors[output]):
            title = f"{place + 1}: {terms[row, place]:+z.2f}"
            sheet.paste_signed(4.9 + 1.28 * place, top, 1.17, vector.reshape(shape), title)
    return sheet


def _draw_bars(sheet: Sheet, terms: np.ndarray, zero: float, inches: float, bottom: float) -> None:
    """Each bar bears its value, so they need no axis. The last is the rest."""
    left, pitch = 1.9, 2.8 / len(terms)
    size = min(9, 20 * pitch)
    for place, term in enumerate(terms):
        x, top = left + place * pitch, zero - max(term, 0) * inches
        sheet.rectangle(x + 0.1 * pitch, top, 0.8 * pitch, abs(term) * inches, fc=SIGNED(0.85 if term > 0 else 0.15))
        sheet.write(x + pitch / 2, top - 0.02, f"{term:+z.2f}", fontsize=size - 1)
        sheet.write(x + pitch / 2, bottom, str(place + 1) if place + 1 < len(terms) else "rest", fontsize=size)
    sheet.rectangle(left, zero, 2.8, 0, fill=False, linewidth=0.6)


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
