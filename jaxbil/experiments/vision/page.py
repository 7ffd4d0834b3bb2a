"""The vision report, from a run's saved numbers."""

import pandas as pd

from jaxbil import plots
from jaxbil.experiments.vision.sections import BAND, model_sections
from jaxbil.report.parts import Page, Picture, Section, Table, provenance
from jaxbil.runs import Runs

_SOURCE = (
    "The claims are those of “A Reproduction Study of Weight-Based Mechanistic Interpretability in Bilinear "
    "MLPs” (Table 1, judged by section 2.2), which reproduces Pearce et al. (2025)."
)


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
        *model_sections(runs),
        Section(
            "Training",
            "The training loss is on noisy images in regimes with noise; test images are always clean.",
            [Picture("training_curves", plots.training_curves(runs), BAND)],
        ),
    ]
