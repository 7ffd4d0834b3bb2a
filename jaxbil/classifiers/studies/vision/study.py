"""The vision study: train each regime and seed, decompose every model, and judge the claims.

A classifier of one layer is read by its eigenvectors, and one of several by its bonds and class trees. `kind_of`
chooses between the two, for this study and for a checkpoint that was trained elsewhere.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.over_training import TrainingSpectra, spectra_over_training
from jaxbil.classifiers.analyses.similarity import less_mean_logit, seed_similarity
from jaxbil.classifiers.datasets.dataset import UNIT_VARIANCE, Dataset
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import VisionConfig, members
from jaxbil.classifiers.studies.images import (
    data_facts,
    load_examples,
    lock_for_data,
    mlp_task,
    stacked_history,
    training_sample,
)
from jaxbil.classifiers.studies.images_page import ALL_DIVERGED, image_page
from jaxbil.classifiers.studies.vision import claims, columns, deep, deep_page, one_layer, one_layer_page
from jaxbil.errors import ConfigError
from jaxbil.report.page import Page, Section
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim
from jaxbil.study.models import StoredModel
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Task

Measured = tuple[pd.DataFrame, one_layer.ClassifierRecord | deep.DeepRecord]

_TITLE = "Bilinear classifiers"
_PAPER_DATA = ("mnist", "fashion_mnist")
_SIMILARITY_SAMPLE = 2000  # training examples


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """All that depends on whether a classifier has one layer or several."""

    # Training
    make_task: Callable[..., Task]
    stored: StoredModel
    model_facts: dict[str, Any]
    # Measuring
    check_memory: Callable[[Dataset, int], None]  # for that many seeds
    measure: Callable[..., Measured]
    judge: Callable[..., list[Claim]]
    # The page
    depth: str  # the end of its title, if any
    opening: Callable[[Runs], list[str]]
    scores: Callable[[pd.DataFrame], dict[str, str]]
    sections: Callable[[Runs, pd.DataFrame], list[Section]]


def kind_of(layers: int) -> Kind:
    if layers == 1:
        return Kind(
            make_task=mlp_task,
            stored=StoredModel("bilinear_mlp"),
            model_facts={},
            check_memory=columns.require_memory_for_terms,
            measure=one_layer.measure,
            judge=claims.judge,
            depth="",
            opening=one_layer_page.opening,
            scores=one_layer_page.scores,
            sections=one_layer_page.sections,
        )
    return Kind(
        make_task=functools.partial(deep.deep_task, layers=layers),
        stored=StoredModel("bilinear_mlp", {"residual": True}),
        model_facts={"layers": layers, "residual": True},
        check_memory=lambda data, seeds: None,  # it ranks no products of columns
        measure=deep.measure,
        judge=lambda *_: [],  # the reproduction study's claims are all about one layer
        depth=f"of {layers} layers",
        opening=deep_page.opening,
        scores=deep_page.scores,
        sections=deep_page.sections,
    )


def kind_of_run(runs: Runs) -> Kind:
    return kind_of(runs.results["model"].get("layers", 1))


def run(config: VisionConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, examples = load_examples(config, data, allow_table=True)
    kind = kind_of(config.layers)
    task = _task(config, examples, kind)

    lock_for_data(workspace, config, examples)
    trained = steps.train(workspace, task, members(config, config.regimes), (examples.train, examples.test))

    table, record = measure_sweep(trained, examples, workspace.progress, config.layers)
    table = _with_seed_similarity(table, trained, kind, examples)
    if config.keep and not table["diverged"].all():
        record = dataclasses.replace(record, over_training=_kept_spectra(trained, kind, workspace.progress))

    facts = data_facts(examples)
    return Findings(
        table=table,
        models=[kind.stored] * len(table),
        record=record,
        data_facts=facts,
        model_facts={"kind": kind.stored.kind, **kind.model_facts},
        claims=kind.judge(table, config, facts["recognised_as"], facts["majority"]),
        work=Work.of(trained),
    )


def _task(config: VisionConfig, examples: Dataset, kind: Kind) -> Task:
    if late := [epoch for epoch in config.keep if epoch > config.epochs]:
        raise ConfigError(f"keep lists epoch {late[0]}, but epochs is {config.epochs}. Keep epochs from 0 to that.")
    kind.check_memory(examples, len(config.seeds))
    noisy = any(regime.noise for regime in config.regimes.values())
    # Standardised features need biases: without them a model could not tell x from -x.
    task = kind.make_task(config, examples, noisy=noisy, bias=bool(examples.features))
    return dataclasses.replace(task, keep=sorted(set(config.keep)))


def measure_sweep(trained: Trained, data: Dataset, progress: bool, layers: int = 1) -> Measured:
    """The kind's measures, with the members' training curves and last losses. Each member has a `regime`."""
    kind = kind_of(layers)
    indices = range(len(trained.members))
    models = {i: kind.stored.from_weights(trained.weights(i)) for i in indices if not trained.diverged(i)}
    widths = [len(trained.weights(0)["embed.weight"])] * (layers + 1)
    table, record = kind.measure(pd.DataFrame(trained.members), models, widths, data, progress)

    history = stacked_history(trained, indices)
    table["train_loss"] = np.where(table["diverged"], np.nan, history["loss"][:, -1].astype(float))
    table["test_loss"] = np.where(table["diverged"], np.nan, history["test_loss"][:, -1].astype(float))
    return table, dataclasses.replace(record, history=history)


def _with_seed_similarity(table: pd.DataFrame, trained: Trained, kind: Kind, data: Dataset) -> pd.DataFrame:
    added = ["model_similarity", "model_similarity_control"]
    table = table.assign(**dict.fromkeys(added, np.nan))
    sample = training_sample(data, _SIMILARITY_SAMPLE)
    for _, rows in table[~table["diverged"]].groupby("regime"):
        chains = [kind.stored.from_weights(trained.weights(index)).chain() for index in rows.index]
        table.loc[rows.index, added] = np.transpose(seed_similarity(chains, sample))
    return table


def _kept_spectra(trained: Trained, kind: Kind, progress: bool) -> TrainingSpectra:
    return spectra_over_training(
        trained,
        lambda weights: less_mean_logit(kind.stored.from_weights(weights).chain()),
        covariance=UNIT_VARIANCE,
        progress=progress,
    )


def make_page(runs: Runs) -> Page:
    if runs.table["diverged"].all():
        return image_page(runs, _TITLE, [ALL_DIVERGED], [], _PAPER_DATA)
    kind = kind_of_run(runs)
    title = f"{_TITLE} {kind.depth}".rstrip()
    return image_page(runs, title, kind.opening(runs), kind.sections(runs, summary(runs)), _PAPER_DATA)


def summary(runs: Runs) -> pd.DataFrame:
    """A row per regime: mean ± standard deviation over the seeds that did not diverge."""
    scores = kind_of_run(runs).scores
    return pd.DataFrame(
        {
            "Regime": regime,
            "Noise": f"{rows['noise'].iloc[0]:g}",
            "Weight decay": f"{rows['weight_decay'].iloc[0]:g}",
            "Seeds": rows["accuracy"].count(),
            **scores(rows),
        }
        for regime, rows in runs.table.groupby("regime", sort=False)
    )
