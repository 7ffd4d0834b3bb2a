"""The frame of an image study's page, and the sentences, tables and curves that several of those pages have."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from pandas.api.typing import SeriesGroupBy

from jaxbil.classifiers.studies.config import NOT_MNIST
from jaxbil.report.page import PAPER_CREDIT, Page, Section, Text, counted, provenance, short_name, spread
from jaxbil.study.config import axis_values
from jaxbil.study.runs import Runs

BAND = "Lines are means over seeds, and bands their range."
ALL_DIVERGED = "Every model diverged, so there is nothing to read from the weights."
_NOTES = "How the data was read"


def image_page(
    runs: Runs,
    title: str,
    opening: Sequence[str],
    sections: Sequence[Section],
    paper_data: Collection[str] = ("mnist",),
) -> Page:
    """`paper_data` are the data sets about which the paper makes claims. On any other, the page has none."""
    config = runs.config
    data = runs.results["data"]
    # Even on one of those, a claim that is about MNIST alone is left out.
    claims = [claim for claim in runs.results["claims"] if NOT_MNIST not in claim["differences"]]
    facts = {
        "Data": data["name"],
        "Training": f"AdamW from a learning rate of {_either(config['learning_rate'])}, seeds {config['seeds']}",
    }
    if data["recognised_as"] not in paper_data:
        claims = []
        facts["Claims"] = (
            "None are shown, since this is not the data about which the reproduction study makes its claims."
        )
    epochs = f"{_either(config['epochs'])} epoch{'s' * (config['epochs'] != 1)}"
    return Page(
        title=f"{title} on {short_name(data['name'])}",
        subtitle=(
            f"{counted(len(runs), 'model')}, trained for {epochs} on "
            f"{data['train_examples']:,} {example_noun(data)} and tested on {data['test_examples']:,}."
            f"{notes_pointer(data)}"
        ),
        opening=opening,
        warnings=divergence_warnings(_diverged_models(runs.table)),
        source=PAPER_CREDIT,
        claims=claims,
        sections=[*sections, *notes_sections(data)],
        facts={**facts, **provenance(runs.results)},
    )


def _either(axis: Any) -> str:
    return " or ".join(f"{value:,g}" for value in axis_values(axis))


def divergence_warnings(models: Sequence[str]) -> list[str]:
    warning = f"Diverged, and left out of every figure: {'; '.join(models)}. Try a lower learning rate."
    return [warning] if models else []


def _diverged_models(table: pd.DataFrame) -> list[str]:
    # A row's settings come before its first measure.
    settings = itertools.takewhile(lambda key: not key.endswith(("accuracy", "r2", "diverged")), table.columns)
    varied = [key for key in settings if table[key].nunique() > 1] or ["seed"]
    diverged = table[table["diverged"]]
    named = []
    for key in varied:  # a value under which every model diverged is named once
        for value, rows in diverged.groupby(key, sort=False):
            if 1 < len(rows) == np.sum(table[key] == value):
                named.append(f"all {len(rows)} models with {key} {value}")
                diverged = diverged.drop(rows.index)
    return [*named, *(", ".join(f"{key} {row[key]}" for key in varied) for _, row in diverged.iterrows())]


def notes_sections(data: Mapping[str, Any]) -> list[Section]:
    """These follow the findings, since a table can have a note for every column."""
    notes = [Text(note) for note in data.get("notes", ())]
    return [Section(_NOTES, "jaxbil noted the following as it read the data.", notes)] if notes else []


def notes_pointer(data: Mapping[str, Any]) -> str:
    """The end of a subtitle, so that no reader misses the notes."""
    notes = data.get("notes")
    return f" See {counted(len(notes), 'note')} under “{_NOTES}”." if notes else ""


def example_noun(data: Mapping[str, Any]) -> str:
    return "rows" if "features" in data else "images"


def baseline(data: Mapping[str, Any]) -> str:
    """A clause to set beside an accuracy. Not every stored run has recorded its commonest class's share."""
    if "majority" in data:
        return f"always answering the commonest class gets {data['majority']:.1%}"
    return f"a random guess gets {1 / len(data['classes']):.1%}"


def chance_cosine(data: Mapping[str, Any]) -> float:
    """The mean |cos| of two images of white noise."""
    return math.sqrt(2 / (math.pi * math.prod(data["image_shape"])))


def means_by(table: pd.DataFrame, keys: str | list[str]) -> pd.DataFrame:
    """Each group's measures, averaged over its seeds. A group whose models all diverged has no row."""
    return table[~table["diverged"]].groupby(keys, sort=False).mean(numeric_only=True)


def by_group(table: pd.DataFrame, keys: Mapping[str, str], measures: Mapping[str, str]) -> pd.DataFrame:
    """A row of text per group, with each measure's mean and deviation. A heading that ends in % scales by 100.

    A measure that the table lacks is left out.
    """
    measures = {key: name for key, name in measures.items() if key in table}
    return pd.DataFrame(
        {
            **dict(zip(keys.values(), group, strict=True)),
            **{name: spread(rows[key] * (100 if name.endswith("%") else 1)) for key, name in measures.items()},
        }
        for group, rows in table.groupby(list(keys), sort=False)
    )


def mean_with_interval(axes: Axes, groups: SeriesGroupBy, color: Any, **line: Any) -> None:
    """Draw each group's mean, in a band of its 90% t interval."""
    mean = groups.mean()
    margin = groups.sem() * scipy.special.stdtrit(groups.count() - 1, 0.95)
    axes.plot(mean, color=color, **line)
    axes.fill_between(mean.index, mean - margin, mean + margin, color=color, alpha=0.18, linewidth=0)
