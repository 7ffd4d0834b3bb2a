"""The matplotlib conventions that every figure shares."""

import io

import matplotlib as mpl
import matplotlib.figure
import matplotlib.image
import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999")
SIGNED = mpl.colormaps["RdBu_r"]


class Figure(matplotlib.figure.Figure):
    """A figure that needs no pyplot state, and that a notebook shows all the same."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=130, layout="constrained")

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    _repr_png_ = png


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def verbatim(text: object) -> str:
    """Users' text for a label: matplotlib would read dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def tidy(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def signed_pixels(image: np.ndarray) -> np.ndarray:
    """RGB bytes with white at zero, red above and blue below, scaled to the largest entry."""
    image = np.nan_to_num(image)
    return SIGNED(0.5 + image / (2 * np.abs(image).max() or 1), bytes=True)[..., :3]


def show_signed(axes: Axes, image: np.ndarray, title: str = "") -> None:
    axes.imshow(signed_pixels(image), interpolation="nearest")
    axes.set_title(title, fontsize=9, pad=3)
    axes.set(xticks=[], yticks=[], frame_on=False)


def signed_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    matplotlib.image.imsave(buffer, np.ascontiguousarray(signed_pixels(image)))
    return buffer.getvalue()
