"""Draw docs/overview.png from a run of `vision.py`, and from the table of every layer in docs/results.md.

python scripts/make_readme_figure.py runs/vision
"""

import argparse
import re
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

import jaxbil

DOCS = Path(__file__).parents[1] / "docs"
LAYER_ROW = re.compile(r"^\| SmolLM2 \| \d+ to \d+ \| ([\d., ]+) \| ([\d., ]+) \|$", re.MULTILINE)


def draw_language_model(axes: Axes) -> None:
    columns = zip(*LAYER_ROW.findall((DOCS / "results.md").read_text()), strict=True)
    quadratic, linear = (np.array(", ".join(cells).split(", "), float) for cells in columns)
    layers = np.arange(len(quadratic))
    axes.plot(layers, 100 * linear, ".-", color="grey", label="The best linear map")
    axes.plot(layers, 100 * quadratic, ".-", color="firebrick", label="jaxbil's quadratic fit")
    axes.set(xlabel="Layer", ylabel="Held-out variance missed, %", ylim=(0, 50))
    axes.legend(frameon=False, ncols=2, loc="upper center")
    axes.spines[["top", "right"]].set_visible(False)


def draw_digits(panel: SubFigure, run: str) -> None:
    spectrum = jaxbil.decompose(jaxbil.load_runs(run).model(regime="full", seed=42).interaction(), 10)
    for digit, axes in enumerate(panel.subplots(2, 5, subplot_kw={"xticks": [], "yticks": []}).flat):
        vector = np.asarray(spectrum.vectors[digit, spectrum.values[digit].argmax()])
        axes.imshow(vector.reshape(28, 28), cmap="RdBu_r", vmin=-vector.max(), vmax=vector.max())
        axes.set_title(str(digit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    run = parser.parse_args().run
    figure = Figure((11, 3.2), layout="constrained")
    left, right = figure.subfigures(1, 2, wspace=0.04)
    left.suptitle("SmolLM2-135M: its MLPs are nearly quadratic", weight="bold")
    draw_language_model(left.subplots())
    right.suptitle("MNIST: each digit's top positive eigenvector", weight="bold")
    draw_digits(right, run)
    figure.savefig(DOCS / "overview.png", dpi=110)


if __name__ == "__main__":
    main()
