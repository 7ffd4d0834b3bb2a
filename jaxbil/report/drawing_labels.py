"""Labels of points, placed so that they cover neither a point nor one another."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Annotation, Text

_MARGIN = 1.5  # around a label, in points, as are the distances below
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
    outside = (frame[0] + half - places).clip(0) + (places + half - frame[1]).clip(0)
    is_label = halves[:, 1] > _MARKER
    lines = point + _ALONG[..., None] * offsets
    crossed = (np.abs(lines[:, :, None] - centres[is_label]) < halves[is_label]).all(-1).sum((0, 2))
    return offsets[np.argmin(covered + outside @ (2 * half[::-1]) + _LINE * crossed)]
