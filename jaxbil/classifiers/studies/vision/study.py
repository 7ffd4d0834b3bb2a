"""The vision study: train each setting and seed, decompose every model, and judge the claims.

A classifier of one layer is read by its eigenvectors, one of several by its bonds and class trees, and a regression by
its terms. `kind_of` chooses among them, for this study and for a checkpoint that was trained elsewhere.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.similarity import less_mean_logit, model_cosines, neighbours
from jaxbil.classifiers.datasets.assemble import with_validation
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.config import SHAPES, VisionConfig, members
from jaxbil.classifiers.studies.images import (
    Splits,
    data_facts,
    load_examples,
    lock_for_data,
    mlp_task,
    stacked_history,
    training_sample,
)
from jaxbil.classifiers.studies.images_page import ALL_DIVERGED, image_page
from jaxbil.classifiers.studies.models import Models, Pair
from jaxbil.classifiers.studies.vision import (
    claims,
    columns,
    deep,
    deep_page,
    grid,
    grid_page,
    one_layer,
    one_layer_page,
    regression,
    regression_page,
)
from jaxbil.errors import ConfigError
from jaxbil.report.page import Page, Section
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim
from jaxbil.study.config import axis_values
from jaxbil.study.models import StoredModel
from jaxbil.study.runs import Runs
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.sweep.task import Member, Task
from jaxbil.tensor.bilinear_mlp import BilinearMLP

Record = one_layer.ClassifierRecord | deep.DeepRecord | regression.RegressionRecord

_PAPER_DATA = ("mnist", "fashion_mnist")
_SIMILARITY_SAMPLE = 2000  # training examples
_VALIDATION_SHARE = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """All that depends on whether a model classifies with one layer or several, or is a regression."""

    # Training
    make_task: Callable[..., Task]
    model_facts: dict[str, Any]
    # Measuring
    check_memory: Callable[[Dataset, int], None]  # for that many seeds
    measure: Callable[[Models, Dataset], tuple[pd.DataFrame, Record]]
    judge: Callable[..., list[Claim]]
    # The page
    title: str
    opening: Callable[[Runs], list[str]]
    scores: Callable[[pd.DataFrame], dict[str, str]]
    sections: Callable[[Runs, pd.DataFrame], list[Section]]


def kind_of(layers: int, task: str = "classification") -> Kind:
    classifier = Kind(
        make_task=mlp_task,
        model_facts={},
        check_memory=columns.require_memory_for_terms,
        measure=one_layer.measure,
        judge=claims.judge,
        title="Bilinear classifiers",
        opening=one_layer_page.opening,
        scores=one_layer_page.scores,
        sections=one_layer_page.sections,
    )
    if task == "regression":
        return dataclasses.replace(
            classifier,
            measure=regression.measure,
            judge=lambda *_: [],
            title="Bilinear regression",
            opening=regression_page.opening,
            scores=regression_page.scores,
            sections=regression_page.sections,
        )
    if layers == 1:
        return classifier
    return Kind(
        make_task=functools.partial(deep.deep_task, layers=layers),
        model_facts={"layers": layers, "residual": True},
        check_memory=lambda data, seeds: None,  # it ranks no products of columns
        measure=functools.partial(deep.measure, layers=layers),
        judge=lambda *_: [],  # the reproduction study's claims are all about one layer
        title=f"Bilinear classifiers of {layers} layers",
        opening=deep_page.opening,
        scores=deep_page.scores,
        sections=deep_page.sections,
    )


def kind_of_run(runs: Runs) -> Kind:
    return kind_of(runs.results["model"].get("layers", 1), runs.results["data"].get("task", "classification"))


def run(config: VisionConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, whole = load_examples(config.in_regimes(), data, allow_table=True, task=config.task)
    if config.task == "regression":
        config = regression.with_batch_size(config, whole)
    config = config.replace(validation=_validation_share(config, whole, workspace))
    examples = with_validation(whole, config.validation or 0)
    kind = kind_of(config.layers, config.task)
    wanted = members(config, config.regimes, SHAPES)
    tasks = {shape: _task(config, shape, examples, kind) for shape in steps.checked_shapes(wanted, SHAPES)}

    lock_for_data(workspace, config, whole)
    trained = steps.train(
        workspace,
        lambda **shape: tasks[tuple(shape.values())],
        wanted,
        _splits(examples),
        shapes=SHAPES,
        if_absent=_stored_shape,
    )

    models = models_of(trained, workspace, residual=config.layers > 1)
    table, record = measure_sweep(trained, models, examples, kind)
    table[["model_similarity", "model_similarity_control"]] = _seed_similarity(models, examples)
    if examples.validation is not None:
        table["chosen"] = table.index.isin(models.pictured[-1:])
    if config.keep and models.weights:
        spectra = models.spectra_over_training(trained, lambda kept: less_mean_logit(models.rebuild(kept).chain()))
        record = dataclasses.replace(record, over_training=spectra)

    facts = data_facts(whole)
    if examples.validation is not None:
        facts.update(train_examples=len(examples.train.y), validation_examples=len(examples.validation.y))
    stored = _stored_model(config, examples)
    return Findings(
        table=table,
        models=[stored] * len(table),
        record=record,
        data_facts=facts,
        model_facts={"kind": stored.kind, **kind.model_facts},
        claims=kind.judge(table, config, facts["recognised_as"], facts.get("majority")),
        work=Work.of(trained),
    )


def _validation_share(config: VisionConfig, data: Dataset, workspace: Workspace) -> float:
    """By default there is a split wherever the page must choose. The regimes of images are shown side by side."""
    if config.validation is not None:
        return config.validation
    stored = workspace.stored_values(config.model_dump(exclude={"validation", "dataset"}))
    if stored is not None:  # its models have trained on all that it did not hold out
        return stored.get("validation", 0.0) if stored.get("experiment") == "vision" else 0.0
    settings = len(members(config, config.regimes, SHAPES)) // len(config.seeds)
    return _VALIDATION_SHARE if settings > (1 if data.features else len(config.regimes)) else 0.0


def _task(config: VisionConfig, shape: tuple[int, ...], examples: Dataset, kind: Kind) -> Task:
    width, epochs, batch_size = shape
    config = config.replace(width=width, epochs=epochs, batch_size=batch_size)
    if config.task == "regression" and config.layers > 1:
        raise ConfigError(
            f"A regression is read by the terms of one layer, and layers is {config.layers}. Set it to 1."
        )
    if late := [epoch for epoch in config.keep if epoch > epochs]:
        raise ConfigError(f"keep lists epoch {late[0]}, but epochs is {epochs}. Keep epochs from 0 to that.")
    if examples.validation is not None and batch_size > (rows := len(examples.train.y)):
        raise ConfigError(
            f"batch_size is {batch_size}, but there are only {rows} training examples beside the "
            f"{len(examples.validation.y)} for validation. Set batch_size to {rows} or less, or validation to 0."
        )
    kind.check_memory(examples, len(config.seeds))
    noisy = any(any(axis_values(regime.noise)) for regime in config.regimes.values())
    # Standardised features need biases: without them a model could not tell x from -x.
    task = kind.make_task(config, examples, noisy=noisy, bias=bool(examples.features))
    return dataclasses.replace(task, keep=sorted(set(config.keep)))


def _splits(data: Dataset) -> Splits:
    splits = [split for split in (data.train, data.test, data.validation) if split is not None]
    if data.task == "regression":
        splits = [regression.standardised(split, **regression.target_units(data)) for split in splits]
    return tuple(splits)


def _stored_shape(saved: Snapshot) -> Member:
    """A cohort whose members do not name their shape has only one."""
    width, epochs = len(saved.weights(0)["embed.weight"]), len(saved.history(0)["loss"])
    return {"width": width, "epochs": epochs, "batch_size": saved.setup["batch_size"][0]}


def _stored_model(config: VisionConfig, data: Dataset) -> StoredModel:
    if config.task == "regression":
        return StoredModel("regressor", regression.target_units(data))
    return StoredModel("bilinear_mlp", {"residual": True} if config.layers > 1 else {})


def models_of(trained: Trained, workspace: Workspace, residual: bool = False) -> Models:
    """With any validation score after each one's last epoch, by which the pictured ones are chosen."""
    models = Models.of(trained, workspace, rebuild=functools.partial(BilinearMLP.from_weights, residual=residual))
    scores = {name: _at_the_end(trained, name) for name in trained.history(0) if name.startswith("validation_")}
    table = models.table.assign(**scores)
    return dataclasses.replace(models, table=grid.by_setting(table), pictured=grid.pictured_models(table))


def measure_sweep(trained: Trained, models: Models, data: Dataset, kind: Kind) -> tuple[pd.DataFrame, Any]:
    """The kind's measures, with the members' training curves and last losses."""
    table, record = kind.measure(models, data)
    table["regime"] = [member["regime"] for member in trained.members]
    table["train_loss"] = _at_the_end(trained, "loss")
    table["test_loss"] = _at_the_end(trained, "test_loss")
    return table, dataclasses.replace(record, history=stacked_history(trained, table.index))


def _at_the_end(trained: Trained, metric: str) -> list[float]:
    indices = range(len(trained.members))
    return [np.nan if trained.diverged(index) else float(trained.history(index)[metric][-1]) for index in indices]


def _seed_similarity(models: Models, data: Dataset) -> np.ndarray:
    def compare(pairs: list[Pair]) -> np.ndarray:
        chains = {index: models.model(index).chain() for index in np.unique(pairs).tolist()}
        return model_cosines(chains, pairs, training_sample(data, _SIMILARITY_SAMPLE))

    return models.mean_with_other_seeds("model-similarity", neighbours, compare)


def make_page(runs: Runs) -> Page:
    kind = kind_of_run(runs)
    if runs.table["diverged"].all():
        return image_page(runs, kind.title, [ALL_DIVERGED], [], _PAPER_DATA)
    by_setting = copy.copy(runs)
    by_setting.table = grid.by_setting(runs.table)
    sections = [*grid_page.sections(runs), *kind.sections(by_setting, summary(runs))]
    return image_page(runs, kind.title, [*paragraphs(runs), *kind.opening(by_setting)], sections, _PAPER_DATA)


def summary(runs: Runs) -> pd.DataFrame:
    return grid_page.summary(runs, kind_of_run(runs).scores)


def paragraphs(runs: Runs) -> list[str]:
    return [] if runs.table["diverged"].all() else grid_page.choice(runs)
