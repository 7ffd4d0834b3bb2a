"""The report on a classifier that was trained elsewhere."""

import pandas as pd

from jaxbil.experiments.vision.sections import model_sections
from jaxbil.report.parts import Page, Section, Table, provenance
from jaxbil.runs import Runs


def make_page(runs: Runs) -> Page:
    data = runs.results["data"]
    residual = runs.results["model"]["residual"]
    about = (
        f"Read as a model {'with' if residual else 'without'} a residual connection, on pixels from 0 to 1. "
        "The weights show neither: if the accuracy is lower than in training, one of them is wrong."
    )
    return Page(
        title=f"The bilinear classifier {runs.table['regime'][0]}",
        subtitle=f"Tested on {data['test_examples']:,} images of {data['name']}.",
        sections=[Section("Accuracy and effective rank", about, [Table(summary(runs))]), *model_sections(runs)],
        facts={"Weights fingerprint": runs.config["weights_fingerprint"], **provenance(runs.results)},
    )


def summary(runs: Runs) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Model": row.regime,
            "Accuracy, %": f"{100 * row.accuracy:.2f}",
            "Rank (embedding)": f"{row.effective_rank_embed:.1f}",
            "Rank (input)": f"{row.effective_rank_input:.1f}",
        }
        for row in runs.table.itertuples()
    )
