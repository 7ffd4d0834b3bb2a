"""The report on a classifier that was trained elsewhere."""

import pandas as pd

from jaxbil.experiments.images.page import example_noun, notes_pointer, notes_sections
from jaxbil.experiments.vision.lead import lead
from jaxbil.experiments.vision.sections import detail_sections, leading_sections, rank_text
from jaxbil.report.parts import Page, Section, Table, provenance, short_name
from jaxbil.runs import Runs


def make_page(runs: Runs) -> Page:
    data = runs.results["data"]
    residual = runs.results["model"]["residual"]
    inputs = "standardised columns" if "features" in data else "pixels from 0 to 1"
    reading = (
        f"It was read as a model {'with' if residual else 'without'} a residual connection, on {inputs}. "
        "The weights show neither: if the accuracy is lower than in training, one of them is wrong."
    )
    tested = f"Tested on {data['test_examples']:,} {example_noun(data)} of {short_name(data['name'])}."
    return Page(
        title=f"The bilinear classifier {runs.table['regime'][0]}",
        subtitle=f"{tested} {reading}{notes_pointer(data)}",
        lead=lead(runs),
        sections=[
            *leading_sections(runs),
            Section("Accuracy and effective rank", rank_text(data), [Table(summary(runs))]),
            *detail_sections(runs),
            *notes_sections(data),
        ],
        facts={
            "Checkpoint": runs.config["checkpoint"],
            "Weights fingerprint": runs.config["weights_fingerprint"],
            "Data": data["name"],
            **provenance(runs.results),
        },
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
