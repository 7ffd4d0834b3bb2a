"""The report on a classifier that was trained elsewhere."""

import pandas as pd

from jaxbil.classifiers.studies.images_page import example_noun, notes_pointer, notes_sections
from jaxbil.classifiers.studies.vision import deep_page
from jaxbil.classifiers.studies.vision.page import opening
from jaxbil.classifiers.studies.vision.page_sections import detail_sections, leading_sections, rank_text
from jaxbil.report.page import Page, Section, Table, provenance, short_name
from jaxbil.study.runs import Runs


def make_page(runs: Runs) -> Page:
    data = runs.results["data"]
    residual = runs.results["model"]["residual"]
    inputs = "standardised columns" if "features" in data else "pixels from 0 to 1"
    reading = (
        f"It was read as a model {'with' if residual else 'without'} a residual connection, on {inputs}. "
        "The weights show neither: if the accuracy is lower than in training, one of them is wrong."
    )
    tested = f"Tested on {data['test_examples']:,} {example_noun(data)} of {short_name(data['name'])}."
    depth = f", of {runs.results['model']['layers']} layers" if deep_page.is_deep(runs) else ""
    return Page(
        title=f"The bilinear classifier {runs.table['regime'][0]}{depth}",
        subtitle=f"{tested} {reading}{notes_pointer(data)}",
        opening=deep_page.opening(runs) if deep_page.is_deep(runs) else opening(runs),
        warnings=findings(runs),
        sections=[*_sections(runs), *notes_sections(data)],
        facts={
            "Checkpoint": runs.config["checkpoint"],
            "Weights fingerprint": runs.config["weights_fingerprint"],
            "Data": data["name"],
            **provenance(runs.results),
        },
    )


def _sections(runs: Runs) -> list[Section]:
    if deep_page.is_deep(runs):
        return deep_page.sections(runs, summary(runs))
    ranks = Section("Accuracy and effective rank", rank_text(runs.results["data"]), [Table(summary(runs))])
    return [*leading_sections(runs), ranks, *detail_sections(runs)]


def findings(runs: Runs) -> list[str]:
    """A warning if the model is clearly more accurate with `residual` the other way."""
    model = runs.results["model"]
    other = model.get("other_reading")  # which earlier runs lack
    if other is None or not other["clearly_better"]:
        return []
    read, better = ("with", "without") if model["residual"] else ("without", "with")
    remedy = f"Repeat the command with --{'no-' if model['residual'] else ''}residual and --overwrite."
    return [
        f"Warning: this model was probably trained {better} a residual connection. Read that way, it gets "
        f"{other['accuracy']:.1%} of the test {example_noun(runs.results['data'])} right. This report reads it "
        f"{read} one, where it gets {runs.table['accuracy'][0]:.1%}. {remedy}"
    ]


def summary(runs: Runs) -> pd.DataFrame:
    if deep_page.is_deep(runs):
        return pd.DataFrame([{"Model": runs.table["regime"][0], **deep_page.scores(runs.table)}])
    return pd.DataFrame(
        {
            "Model": row.regime,
            "Accuracy, %": f"{100 * row.accuracy:.2f}",
            "Rank (embedding)": f"{row.effective_rank_embed:.1f}",
            "Rank (input)": f"{row.effective_rank_input:.1f}",
        }
        for row in runs.table.itertuples()
    )
