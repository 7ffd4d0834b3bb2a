"""What the figures share: colours and labels, curves, signed images and matrices, and the labelling of points."""

import io
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import numpy as np
import pandas as pd
import PIL.Image
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import BboxImage
from matplotlib.patches import Rectangle
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Bbox, TransformedBbox

from jaxbil.report.fonts import fallback_fonts

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999")
COLOUR_COUNT = len(_COLOURS)
SIGNED = mpl.colormaps["RdBu_r"]
_SIGNED_BYTES = SIGNED(np.arange(SIGNED.N), bytes=True)[:, :3]  # a page looks up hundreds of images in it
_INK = mpl.colormaps["gray_r"]
MISSING = "#b4b4b4"  # a cell without a value, which must not look like zero

KEY_INCHES = 5.6  # the width of the key of a `Sheet`
_KEY_HEIGHT = 0.35
_LONGEST_LABEL = 24  # in a gallery
_CHARACTER_INCHES = 0.08  # at 9 points
_LINE_INCHES = 0.18


class Figure(matplotlib.figure.Figure):
    """A figure that needs no pyplot state, and that a notebook shows all the same."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=130, layout="constrained")

    def draw(self, renderer: RendererBase) -> None:
        with fallback_fonts(self):
            super().draw(renderer)

    def encoded(self, file_format: str) -> bytes:
        """The figure as a "png", "pdf" or "svg" file. In the last two, text stays text that one can edit."""
        if file_format == "png":
            return png_of(self.pixels(), self.dpi)
        buffer = io.BytesIO()
        with mpl.rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
            self.savefig(buffer, format=file_format)
        return buffer.getvalue()

    def pixels(self) -> np.ndarray:
        """RGBA bytes. `savefig` would draw the figure twice."""
        canvas = FigureCanvasAgg(self)
        with mpl.rc_context({"text.hinting": "no_hinting"}):  # as in a PDF. Hinting takes most of a letter's time
            canvas.draw()
        return np.asarray(canvas.buffer_rgba())

    def png(self) -> bytes:
        return self.encoded("png")

    _repr_png_ = png


class Sheet(Figure):
    """A figure of many small signed images, which are placed by hand, in inches from its top left corner.

    Axes for each image, and laying those out, would take ten times as long as the drawing. The key is at the bottom.
    """

    def __init__(self, width: float, height: float, image_shape: Sequence[int]) -> None:
        super().__init__(max(width, KEY_INCHES), height + _KEY_HEIGHT)
        self.set_layout_engine("none")
        self._write_key(image_shape)

    def rectangle(self, x: float, y: float, width: float, height: float, **style: Any) -> None:
        box = self._box(x, y, width, height)
        self.add_artist(Rectangle((box.x0, box.y0), box.width, box.height, **style))

    def write(self, x: float, y: float, text: str, **style: Any) -> None:
        """By default, that point is at the middle of the text's lower edge."""
        point = self._box(x, y, 0, 0)
        self.text(point.x0, point.y0, text, {"fontsize": 9, "ha": "center", "va": "bottom", **style})

    def paste(self, x: float, y: float, side: float, pixels: np.ndarray, framed: bool = False) -> None:
        """An image, at the top of that square and in its middle. A grey one has black ink."""
        height, width = side * np.array(pixels.shape[:2]) / max(pixels.shape[:2])
        place = self._box(x + (side - width) / 2, y, width, height)
        image = _Pixels(TransformedBbox(place, self.transFigure), cmap=_INK)
        image.set_data(pixels)
        self.add_artist(image)
        if framed:
            self.rectangle(x + (side - width) / 2, y, width, height, fill=False, linewidth=0.8)

    def paste_signed(self, x: float, y: float, side: float, image: np.ndarray, title: str) -> None:
        self.paste(x, y, side, _signed_pixels(image))
        self.write(x + side / 2, y - 0.02, title)

    def _box(self, x: float, y: float, width: float, height: float) -> Bbox:
        across, down = self.get_size_inches()
        return Bbox.from_bounds(x / across, 1 - (y + height) / down, width / across, height / down)

    def _write_key(self, image_shape: Sequence[int]) -> None:
        """It has no numbers, since the images share no scale."""
        levels = np.array([[-1.0, 0.0, 1.0]])
        title, x = "Each image has its own scale:", self.get_figwidth() / 2 - 0.15
        if len(image_shape) == 3:
            levels = np.dstack([levels] * 3)
            title, x = "In each channel, on each image's own scale:", x + 0.3
        y = self.get_figheight() - _KEY_HEIGHT / 2
        self.write(x - 0.1, y, title, ha="right", va="center")
        for word, shade in zip(("negative", "zero", "positive"), _signed_pixels(levels)[0], strict=True):
            self.rectangle(x, y - 0.05, 0.13, 0.1, facecolor=shade / 255, edgecolor="grey", linewidth=0.5)
            self.write(x + 0.2, y, word, ha="left", va="center")
            x += 0.33 + 0.07 * len(word)


class _Pixels(BboxImage):
    """It enlarges its colours as bytes, where matplotlib would go through floats at the full size."""

    def make_image(self, renderer: RendererBase, magnification: float = 1.0, unsampled: bool = False) -> Any:
        box = self.get_window_extent(renderer)
        width, height = np.maximum(1, np.multiply(box.size, magnification)).round().astype(int)
        colours = PIL.Image.fromarray(self.to_rgba(np.asarray(self.get_array()), bytes=True))
        return np.asarray(colours.resize((width, height), PIL.Image.Resampling.NEAREST))[::-1], box.x0, box.y0, None


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def verbatim(text: object) -> str:
    """Users' text for a label: matplotlib would read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def shortened(text: str, width: int) -> str:
    """For a label with little room. Both ends stay, since names often differ only in their last characters.

    >>> shortened("measurement number 12", 12)
    'measur…er 12'
    """
    return text if len(text) <= width else f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"


def short_labels(names: Collection[object], width: int) -> list[str]:
    """`shortened` names that stay apart: up to twice as wide if they must be, and failing that numbered.

    >>> short_labels(["the first of two names", "the first or two names"], 5)
    ['1: th…es', '2: th…es']
    """
    texts = [str(name) for name in names]
    for allowed in range(width, 2 * width + 1):
        labels = [shortened(text, allowed) for text in texts]
        if len(set(labels)) == len(set(texts)):
            return labels
    return [f"{place + 1}: {shortened(text, width)}" for place, text in enumerate(texts)]


def _width(text: object) -> int:
    """In Latin letters, of which a Chinese character takes two."""
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in str(text))


def tidy(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def legend(axes: Axes, title: str | None = None, **place: Any) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(title=title, frameon=False, fontsize=8, title_fontsize=8, **place)


def curves(axes: Axes, table: pd.DataFrame, x: str, y: str, by: str | None = None, **style: object) -> None:
    """For each value of `by`, the mean of `y` at each `x`, in a band over the rows' range."""
    for index, (name, rows) in enumerate(table.groupby(by, sort=False) if by else [(None, table)]):
        ends = rows.groupby(x)[y].agg(["min", "mean", "max"])
        options: dict = {"color": colour(index), "marker": "o" if len(ends) < 15 else None, "markersize": 4, **style}
        options.setdefault("label", None if name is None else verbatim(name))
        axes.fill_between(ends.index, ends["min"], ends["max"], color=options["color"], alpha=0.18, linewidth=0)
        axes.plot(ends.index, ends["mean"], **options)


def heatmap(
    axes: Axes, matrix: np.ndarray, title: str, rows: Collection[object] = (), columns: Collection[object] = ()
) -> None:
    """A signed matrix with white at zero and grey for NaN, and its colour bar."""
    limit = np.abs(np.nan_to_num(matrix)).max(initial=0) or 1
    shades = SIGNED.with_extremes(bad=MISSING)
    image = axes.imshow(
        np.atleast_2d(matrix), cmap=shades, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest"
    )
    if len(rows):
        axes.set_yticks(range(len(rows)), map(verbatim, rows), fontsize=7)
    if len(columns):
        upright = max(map(_width, columns)) < 3 and len(columns) < 30
        axes.set_xticks(range(len(columns)), map(verbatim, columns), fontsize=7, rotation=0 if upright else 90)
    axes.set_title(title, fontsize=10)
    axes.figure.colorbar(image, ax=axes, shrink=0.8).ax.tick_params(labelsize=7)


def gallery(images: Collection[np.ndarray], rows: Collection[object], columns: Collection[object]) -> Figure:
    """Signed images, [rows, columns, ...], as one labelled sheet. Each has its own scale."""
    shape = np.shape(next(iter(images)))[1:]
    side = max(_LINE_INCHES, min(0.9, 9 / len(columns)))
    labels = [str(row) for row in rows]
    pitch = max(side * min(1, shape[0] / shape[1]), _LINE_INCHES * max(label.count("\n") + 1 for label in labels))
    names = short_labels(columns, _LONGEST_LABEL)
    longest = max(map(_width, names)) * _CHARACTER_INCHES
    upright = longest < side
    top = 0.3 if upright else 0.3 + longest
    left = 0.3 + _CHARACTER_INCHES * max(_width(line) for label in labels for line in label.split("\n"))
    sheet = Sheet(left + side * len(columns) + 0.1, top + pitch * len(labels), shape)
    left += (sheet.get_figwidth() - left - side * len(columns) - 0.1) / 2
    for place, name in enumerate(names):
        sheet.write(left + (place + 0.5) * side, top - 0.05, verbatim(name), rotation=0 if upright else 90)
    for row, (label, its_images) in enumerate(zip(labels, images, strict=True)):
        sheet.write(left - 0.08, top + (row + 0.5) * pitch, verbatim(label), ha="right", va="center")
        for place, image in enumerate(its_images):
            sheet.paste(left + (place + 0.02) * side, top + row * pitch, 0.96 * side, _signed_pixels(image))
    return sheet


def png_of(pixels: np.ndarray, dpi: float = 96) -> bytes:
    """It leaves the interpreter free, so another thread can draw meanwhile."""
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).convert("RGB").save(buffer, "png", dpi=(dpi, dpi))
    return buffer.getvalue()


def signed_png(image: np.ndarray) -> bytes:
    return png_of(_signed_pixels(image))


def _signed_pixels(image: np.ndarray) -> np.ndarray:
    """RGB bytes with white at zero, red above and blue below, scaled to the largest entry.

    A colour image has grey at zero instead, and each channel moves its own way.
    """
    image = np.nan_to_num(image)
    unit = 0.5 + image / (2 * np.abs(image).max() or 1)
    if image.ndim == 3:
        return (255 * unit).round().astype(np.uint8)
    return _SIGNED_BYTES.take((SIGNED.N * unit).astype(int), 0, mode="clip")


# For `label_points`, in points.
_MARGIN = 1.5  # around a label
_MARKER = 3.5
_LINE = 0.3  # thin, so that a crowded label covers a line rather than a point
_ADJACENT = 5.5  # a label this near needs no line, which would read as a minus sign
_DISTANCES = np.arange(5, 90, 4)
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_WAYS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_ALONG = np.linspace(0.2, 0.8, 6)[:, None]  # a line is known by these points on it


def label_points(axes: Axes, points: np.ndarray, texts: Sequence[str], avoid: np.ndarray) -> None:
    """Each label goes to the nearest free place, with a line if that is far. It keeps off `avoid` too."""
    line = {"arrowstyle": "-", "linewidth": 0.5, "color": "darkgrey", "shrinkA": 0, "shrinkB": _MARKER}
    labels = [
        axes.annotate(
            text,
            tuple(point),
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            arrowprops=line,
            bbox={"boxstyle": "square,pad=0.05", "facecolor": "white", "edgecolor": "none"},
            in_layout=False,
        )
        for point, text in zip(points, texts, strict=True)
    ]
    axes.add_artist(_Placer(labels, np.concatenate([points, avoid])))


class _Placer(Artist):
    """Draws nothing, but moves the labels just before they are drawn: only then is the size of the axes known."""

    def __init__(self, labels: Sequence[Annotation], obstacles: np.ndarray) -> None:
        super().__init__()
        self.set_in_layout(False)
        self._labels = labels
        self._obstacles = obstacles

    def draw(self, renderer: RendererBase) -> None:
        assert isinstance(self.axes, Axes)
        pixels = np.asarray(renderer.points_to_pixels(1.0))
        frame = self.axes.bbox.get_points() / pixels
        centres = self.axes.transData.transform(self._obstacles) / pixels
        halves = np.full_like(centres, _MARKER)
        for label, point in zip(self._labels, centres, strict=False):
            half = Text.get_window_extent(label, renderer).size / pixels / 2 + _MARGIN
            offset = _free_offset(point, half, centres, halves, frame)
            label.xyann = tuple(offset)
            assert label.arrow_patch is not None
            label.arrow_patch.set_visible(np.max(np.abs(offset) - half) > _ADJACENT)
            line = point + _ALONG * offset
            centres = np.vstack([centres, point + offset, line])
            halves = np.vstack([halves, half, np.full_like(line, _LINE)])


def _free_offset(
    point: np.ndarray, half: np.ndarray, centres: np.ndarray, halves: np.ndarray, frame: np.ndarray
) -> np.ndarray:
    """From `point` to the nearest place for a box within the frame and off the others, or else to the least covered."""
    offsets = (_WAYS * (_DISTANCES[:, None, None] + half)).reshape(-1, 2)
    places = point + offsets
    covered = (half + halves - np.abs(places[:, None] - centres)).clip(0).prod(-1).sum(-1)
    overhang = (frame[0] + half - places).clip(0) + (places + half - frame[1]).clip(0)
    is_label = halves[:, 1] > _MARKER
    lines = point + _ALONG[..., None] * offsets
    crossed = (np.abs(lines[:, :, None] - centres[is_label]) < halves[is_label]).all(-1).sum((0, 2))
    return offsets[np.argmin(covered + overhang @ (2 * half[::-1]) + _LINE * crossed)]
