"""Going on with a run that an earlier jaxbil stored.

A run of format 1 keeps some long results only in its finished files. Saved as stages, they can be reused.
"""

import contextlib
import dataclasses
import functools

import jax
import pandas as pd

from jaxbil.errors import StorageError
from jaxbil.language import outliers
from jaxbil.language.circuits.faithfulness import Faithfulness
from jaxbil.language.circuits.pipeline import (
    FAITHFULNESS_STAGE,
    FEATURES_STAGE,
    LIMITS_STAGE,
    TALLY_STAGE,
    FeatureTable,
)
from jaxbil.language.circuits.pipeline_text import AnalysedText
from jaxbil.language.circuits.tally import TallyState
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import Reader, first_rows
from jaxbil.language.text.tokens import batches
from jaxbil.storage.stage import Stage
from jaxbil.storage.workspace import Workspace
from jaxbil.study.runs import Runs
from jaxbil.study.runs_loading import load_runs


def is_counted_by_size(stages: Stage) -> bool:
    """Also true of an analysis that has counted nothing yet."""
    names = stages.names()
    return LIMITS_STAGE in names or not {FAITHFULNESS_STAGE, TALLY_STAGE}.intersection(names)


def counts_alike(stages: Stage, lm: Transformer, layer: int, context: int, text: AnalysedText) -> bool:
    """Whether the stages of an exact analysis counted the tokens that count now. Only earlier ones cost a pass."""
    if is_counted_by_size(stages):
        return True
    done, tally = (stages / TALLY_STAGE).latest_record(TallyState) or (0, None)
    reader = Reader(lm)
    limits = reader.limits(first_rows(text.stream(), lm, context), layer)
    tokens = 0
    for batch in batches(text.stream(), lm.tokenizer, context, outliers.TOKENS, multiple=jax.local_device_count()):
        if (reader.counted_in(batch, layer, limits)[0] != batch.counted.ravel()).any():
            return False
        tokens += batch.counted[: max(0, done - batch.first_document)].sum()
    return tally is None or tokens == tally.tokens[0]


def earlier_run(workspace: Workspace) -> Runs | None:
    """The finished run that this one extends, if it is of format 1 and can be read."""
    if workspace.begun:
        with contextlib.suppress(StorageError):  # unfinished or damaged, so its numbers are computed again
            runs = load_runs(workspace.path)
            if runs.results["format_version"] == 1 and runs.tables:
                return runs
    return None


def adopt_stages(workspace: Workspace) -> None:
    """Of a run of `jaxbil circuits`."""
    if (runs := earlier_run(workspace)) is not None:
        adopt_checks(runs.table.iloc[0], workspace.stages)
        adopt_features(runs, workspace.stages)


def adopt_checks(row: pd.Series, stages: Stage) -> None:
    values = [float(row[field.name]) for field in dataclasses.fields(Faithfulness)]
    (stages / FAITHFULNESS_STAGE).once(Faithfulness, functools.partial(Faithfulness, *values))


def adopt_features(runs: Runs, stages: Stage) -> None:
    (stages / FEATURES_STAGE).once(FeatureTable, lambda: runs.record(FeatureTable))
