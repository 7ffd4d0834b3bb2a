"""The frame of an image study's page."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from pandas.api.typing import SeriesGroupBy
from scipy.special import stdtrit

from jaxbil.report.parts import STUDY, Page, Section, provenance, spread
from jaxbil.runs import Runs

BAND = "Lines are means over seeds, and bands their range."


def image_page(runs: Runs, title: str, sections: Sequence[Section]) -> Page:
    config = runs.config
    data = runs.results["data"]
    table = runs.table
    # A row's settings come before its first measure.
    settings = itertools.takewhile(lambda column: column not in ("accuracy", "diverged"), table.columns)
    varied = [key for key in settings if table[key].nunique() > 1] or ["seed"]
    diverged = [", ".join(f"{key} {row[key]}" for key in varied) for _, row in table[table["diverged"]].iterrows()]
    warning = f"Diverged, and left out of every figure: {'; '.join(diverged)}. Try a lower learning rate."
    return Page(
        title=f"{title} on {data['name']}",
        subtitle=(
            f"{len(table)} models, each trained for {config['epochs']} epochs. The data has "
            f"{data['train_examples']:,} training and {data['test_examples']:,} test examples."
        ),
        warnings=[*([warning] if diverged else []), *data.get("notes", ())],
        source=STUDY,
        claims=runs.results["claims"],
        sections=sections,
        facts={
            "Training": f"AdamW from a learning rate of {config['learning_rate']:g}, seeds {config['seeds']}",
            **provenance(runs.results),
        },
    )


def by_group(table: pd.DataFrame, keys: Mapping[str, str], measures: Mapping[str, str]) -> pd.DataFrame:
    """A row of text per group, with each measure's mean and deviation. A heading that ends in % scales by 100."""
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
    margin = groups.sem() * stdtrit(groups.count() - 1, 0.95)
    axes.plot(mean, color=color, **line)
    axes.fill_between(mean.index, mean - margin, mean + margin, color=color, alpha=0.18, linewidth=0)
