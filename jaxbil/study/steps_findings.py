"""What a study returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd

from jaxbil.study.claims import Claim
from jaxbil.study.models import StoredModel
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.growth import CohortRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """How much was computed. `steps` are optimiser steps, or the units of whichever stage resumes."""

    steps: int = 0
    resumed_from_step: int = 0
    devices: int = 1
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    earlier_seconds: float = 0.0  # of training, by the processes that this one took over from
    cohorts: Sequence[CohortRecord] = ()
    machine: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # if an earlier process did all the training

    @classmethod
    def of(cls, trained: Trained) -> Self:
        return cls(
            steps=trained.step,
            resumed_from_step=trained.resumed_from_step,
            devices=trained.devices,
            train_seconds=trained.seconds,
            compile_seconds=trained.compile_seconds,
            earlier_seconds=trained.resumed_from_seconds,
            cohorts=trained.cohorts,
            machine=trained.machine if trained.resumed_from_step == trained.step else {},
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """The numbers of a run.

    Attributes:
        table: a row per model, in the order of the sweep's members.
        models: for each row, its kind of model and where the weights are.
        record: the typed result behind the figures, which `runs.record` gives back to the page.
        data_facts, model_facts: JSON about the data and about the models, for the page.
    """

    table: pd.DataFrame
    models: Sequence[StoredModel]
    record: Any
    data_facts: dict[str, Any]
    model_facts: dict[str, Any]
    claims: Sequence[Claim] = ()
    work: Work = dataclasses.field(default_factory=Work)
