"""The vision report, from a run's saved numbers."""

import numpy as np
import pandas as pd

from jaxbil import plots
from jaxbil.analysis.eigenimages import leading
from jaxbil.analysis.explanation import Explanation
from jaxbil.report.parts import Chooser, Page, Part, Picture, Section, Table, Tiles, provenance
from jaxbil.runs import Runs
from jaxbil.tensor.spectrum import Spectrum

_SOURCE = (
    "The claims are those of “A Reproduction Study of Weight-Based Mechanistic Interpretability in Bilinear "
    "MLPs” (Table 1, judged by section 2.2), which reproduces Pearce et al. (2025)."
)
_BAND = "Lines are means over seeds, and bands their range."


def make_page(runs: Runs) -> Page:
    config, data, table = runs.config, runs.results["data"], runs.table
    diverged = [f"{row.regime} with seed {row.seed}" for row in table[table["diverged"]].itertuples()]
    warning = f"Diverged, and left out of every figure: {', '.join(diverged)}. Try a lower learning rate."
    return Page(
        title=f"Bilinear classifiers on {data['name']}",
        subtitle=(
            f"{len(table)} models of width {config['width']}, each trained for {config['epochs']} epochs on "
            f"{data['train_examples']:,} images and tested on {data['test_examples']:,}."
        ),
        warnings=[warning] if diverged else [],
        source=_SOURCE,
        claims=runs.results["claims"],
        sections=_sections(runs) if len(diverged) < len(table) else [],
        facts={
            "Training": (
                f"AdamW from a learning rate of {config['learning_rate']:g} with cosine decay, batches of "
                f"{config['batch_size']}, seeds {', '.join(map(str, config['seeds']))}"
            ),
            **provenance(runs.results),
        },
    )


def summary(runs: Runs) -> pd.DataFrame:
    """A row per regime: mean ± standard deviation over the seeds that did not diverge."""

    def spread(values: pd.Series, digits: int) -> str:
        deviation = f" ± {values.std():.{digits}f}" if values.count() > 1 else ""
        return f"{values.mean():.{digits}f}{deviation}" if values.count() else "diverged"

    return pd.DataFrame(
        {
            "Regime": regime,
            "Noise": f"{rows['noise'].iloc[0]:g}",
            "Weight decay": f"{rows['weight_decay'].iloc[0]:g}",
            "Seeds": rows["accuracy"].count(),
            "Accuracy, %": spread(100 * rows["accuracy"], 2),
            "Rank (embedding)": spread(rows["effective_rank_embed"], 1),
            "Rank (input)": spread(rows["effective_rank_input"], 1),
        }
        for regime, rows in runs.table.groupby("regime", sort=False)
    )


def _sections(runs: Runs) -> list[Section]:
    # The last regime comes first in the menus: in the study's grid it is the fully regularised one.
    shown = [(place, runs.table.loc[index]) for place, index in enumerate(runs.analysis["shown"])][::-1]
    return [
        Section(
            "Accuracy against effective rank",
            "Each class's logit is a quadratic form, and its effective rank counts the eigenvalues that matter. "
            "The rank depends on the basis: the embedding basis is the model's own coordinates, which the study "
            "reports, and the input basis is the pixels, where the rank belongs to the function alone.",
            [
                Table(summary(runs)),
                Picture("accuracy_vs_rank", plots.accuracy_vs_rank(runs), "A point per model."),
            ],
        ),
        Section(
            "Eigenvectors",
            "In the input basis. An image that overlaps an eigenvector raises the class's logit if the eigenvalue "
            "is positive, and lowers it if negative. The overlap is squared, so swapping red and blue changes "
            "nothing.",
            [_gallery(runs, shown)],
        ),
        Section(
            "Spectra",
            "How fast the eigenvalues fall off.",
            [Picture("spectra", plots.spectra(runs), f"Averaged over classes. {_BAND}")],
        ),
        Section(
            "Truncation",
            "The classifier when each class keeps only its eigenvectors of largest |eigenvalue|.",
            [Picture("truncation", plots.truncation(runs), _BAND)],
        ),
        Section(
            "Single predictions",
            "A logit is exactly the sum of eigenvalue x (eigenvector · image)² over the class's eigenvectors. "
            "These are the largest terms for the first two test images, and for the model's first mistake after them.",
            [_predictions(runs, shown)],
        ),
        Section(
            "Training",
            "The training loss is on noisy images in regimes with noise; test images are always clean.",
            [Picture("training_curves", plots.training_curves(runs), _BAND)],
        ),
    ]


def _gallery(runs: Runs, shown: list[tuple[int, pd.Series]]) -> Chooser:
    classes, shape = runs.results["data"]["classes"], runs.results["data"]["image_shape"]
    panels: dict[tuple[int, ...], list[Part]] = {}
    for option, (place, row) in enumerate(shown):
        spectrum = Spectrum(runs.analysis["shown_values"][place], runs.analysis["shown_vectors"][place])
        figure = plots.eigenvectors(spectrum, image_shape=shape, classes=classes)
        caption = f"Regime {row.regime}, seed {row.seed}. Above each image is its eigenvalue."
        panels[option, 0] = [Picture(f"eigenvectors_{place}_{row.regime}", figure, caption)]
        for sign, word in ((+1, "Positive"), (-1, "Negative")):
            for output, (values, vectors) in enumerate(zip(*leading(spectrum, sign, 6), strict=True)):
                pairs = zip(values, vectors, strict=True)
                images = [(vector.reshape(shape), f"{value:+.3g}") for value, vector in pairs if np.isfinite(value)]
                title = f"{word} eigenvalues of class {classes[output]}, regime {row.regime}, seed {row.seed}"
                panels.setdefault((option, output + 1), []).append(Tiles(title, images))
    return Chooser({"Regime": [row.regime for _, row in shown], "Class": ["all", *classes]}, panels)


def _predictions(runs: Runs, shown: list[tuple[int, pd.Series]]) -> Chooser:
    data, saved = runs.results["data"], runs.analysis
    panels: dict[tuple[int, ...], list[Part]] = {}
    for option, (place, row) in enumerate(shown):
        for example, index in enumerate(saved["explained_index"][place]):
            explained = Explanation(*(saved[f"explained_{name}"][place, example] for name in Explanation._fields))
            label = saved["explained_label"][place, example]
            figure = plots.explanation(explained, image_shape=data["image_shape"], classes=data["classes"], label=label)
            caption = f"Test image {index}; regime {row.regime}, seed {row.seed}."
            name = f"prediction_{place}_{row.regime}_{example}"
            panels.setdefault((option,), []).append(Picture(name, figure, caption))
    return Chooser({"Regime": [row.regime for _, row in shown]}, panels)
