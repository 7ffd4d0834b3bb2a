"""The grokking study: train nets to add modulo a number, and measure their waves at each kept epoch."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax import Array
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from threadpoolctl import threadpool_limits

from jaxbil import sweep
from jaxbil.classifiers.analyses.fourier import (
    fourier_shares,
    leading_vectors,
    lookup_matrices,
    structure,
    wave_matrices,
)
from jaxbil.classifiers.analyses.over_training import TrainingSpectra, weights_by_epoch
from jaxbil.classifiers.studies.images import stacked_history
from jaxbil.classifiers.studies.models import Models
from jaxbil.errors import ConfigError
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.config import Axis, Seeds, Settings
from jaxbil.study.models import CENTRED_LAYER, StoredModel
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.interaction import Interaction

Pairs = tuple[np.ndarray, np.ndarray]  # two one-hot numbers side by side, and their sum

LEARNED = 0.99  # the accuracy from which a net counts as knowing a set of pairs


class GrokkingConfig(Settings):
    """A bilinear net learns `(a + b) % modulus`, for each `weight_decay` and seed."""

    GROWING = ("seeds", "weight_decay")

    modulus: Annotated[int, Field(ge=3)] = 31
    train_share: Annotated[float, Field(gt=0, lt=1)] = 0.6
    split_seed: NonNegativeInt = 0
    seeds: Seeds = (0, 1, 2, 3, 4)
    weight_decay: Axis[NonNegativeFloat] = (0.0, 0.1, 0.3, 1.0)
    epochs: PositiveInt = 2000
    learning_rate: PositiveFloat = 0.01
    width: PositiveInt = 64
    snapshots: Annotated[int, Field(ge=2, le=1000)] = 20

    @field_validator("weight_decay")
    @classmethod
    def _with_control(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if 0 not in values:
            raise ValueError(f"the nets without decay are the control. Add 0, as in {(0, *values)}.")
        return values


def run(config: GrokkingConfig, workspace: Workspace) -> Findings:
    p = config.modulus
    # The Fourier measures hold several sets of p matrices, each 2p by 2p, in float64.
    needed = 256 * p**3 + 32 * p**2 * config.width
    require_memory(needed, f"Measuring modulus {p} at width {config.width}", "Lower modulus or width.")
    data = split_pairs(config)
    sizes = {f"{name}_examples": len(y) for name, (_, y) in data.items()}
    task = _addition_task(config, sizes["train_examples"])
    members = sweep.grid(weight_decay=sorted(config.weight_decay), seed=config.seeds)
    data_fingerprint = fingerprint({name: x for name, (x, _) in data.items()})

    steps.lock_folder(workspace, config, {"data_fingerprint": data_fingerprint})
    trained = steps.train(workspace, task, members, data)

    with threadpool_limits(1, "blas"):  # on small matrices, threads mostly wait for one another
        table, record = _measure(trained, data["train"], workspace)
    return Findings(
        table=table,
        models=[StoredModel(CENTRED_LAYER)] * len(table),
        record=record,
        data_facts={"name": f"addition modulo {p}", **sizes, "fingerprint": data_fingerprint},
        model_facts={"kind": CENTRED_LAYER},
        work=Work.of(trained),
    )


def split_pairs(config: GrokkingConfig) -> dict[str, Pairs]:
    """All pairs of numbers, dealt at random into "train" and "test"."""
    p = config.modulus
    count = round(config.train_share * p**2)
    if not 0 < count < p**2:
        raise ConfigError(f"train_share {config.train_share} takes {count} of the {p**2} pairs. Bring it nearer 0.5.")
    a, b = np.divmod(np.random.default_rng(config.split_seed).permutation(p**2), p)
    one_hot = np.eye(p, dtype=np.float32)
    x = np.hstack([one_hot[a], one_hot[b]])
    y = (a + b) % p
    return {"train": (x[:count], y[:count]), "test": (x[count:], y[count:])}


def logits(weights: Weights, x: np.ndarray) -> Array:
    return ((x @ weights["left"].T) * (x @ weights["right"].T)) @ weights["out"].T


def to_interaction(weights: Mapping[str, Any]) -> Interaction:
    """The logits less their mean. The softmax ignores that mean, so it is free to grow until it hides the rest."""
    return Interaction(weights["left"], weights["right"], weights["out"] - weights["out"].mean(0))


def _addition_task(config: GrokkingConfig, examples: int) -> Task:
    """An epoch is one step on all the training pairs. A member has a `weight_decay`."""
    p = config.modulus
    shapes = {"left": (config.width, 2 * p), "right": (config.width, 2 * p), "out": (p, config.width)}

    def init(key: Array, hyper: Hyper) -> Weights:
        keys = dict(zip(shapes, jax.random.split(key, 3), strict=True))
        return {name: jax.random.normal(keys[name], shape) / shape[1] ** 0.5 for name, shape in shapes.items()}

    def loss(weights: Weights, batch: Pairs, hyper: Hyper) -> Array:
        x, y = batch
        return optax.softmax_cross_entropy(logits(weights, x), jax.nn.one_hot(y, p)).mean()

    def evaluate(weights: Weights, data: dict[str, Pairs], hyper: Hyper) -> dict[str, Array]:
        return {f"{name}_accuracy": jnp.mean(logits(weights, x).argmax(-1) == y) for name, (x, y) in data.items()}

    # Evenly spaced in the logarithm, since memorising takes far fewer epochs than generalising.
    later = np.geomspace(config.epochs, config.epochs / 200, config.snapshots - 1)
    return Task(
        init=init,
        draw=lambda key, data, rows: data["train"],
        loss=loss,
        optimizer=lambda hyper: optax.adamw(config.learning_rate, b2=0.98, weight_decay=hyper["weight_decay"]),
        evaluate=evaluate,
        examples=examples,
        batch_size=examples,
        epochs=config.epochs,
        keep=sorted({0, *map(round, later)}),
    )


@dataclasses.dataclass(frozen=True)
class GrokkingRecord:
    """The arrays have a row for each member of `finished`, which are those that did not diverge.

    Attributes:
        history: each metric, [finished, epochs].
        fourier: a row per member and kept epoch, with the measures of `structure`.
        lookup: one row, with those measures for a table of the training pairs.
        shares: the Fourier share by frequency, [finished, kept epochs, frequencies].
        vectors: the leading eigenvector for each wave over the answers, [finished, start and end, frequencies, 2p].
    """

    finished: np.ndarray
    history: dict[str, np.ndarray]
    spectra: TrainingSpectra
    fourier: pd.DataFrame
    lookup: pd.DataFrame
    shares: np.ndarray
    vectors: np.ndarray


class Waves(NamedTuple):
    """What is kept of one member, as in `GrokkingRecord`."""

    fourier: pd.DataFrame
    shares: np.ndarray
    vectors: np.ndarray


def _measure(trained: Trained, train: Pairs, workspace: Workspace) -> tuple[pd.DataFrame, GrokkingRecord]:
    models = Models.of(trained, workspace).unless_all_diverged()
    found = models.measured(Waves, lambda new: ((index, _waves(trained, index)) for index in new))
    fourier = pd.concat({index: waves.fourier for index, waves in found.items()}, names=["member"])
    record = GrokkingRecord(
        finished=np.array(list(found)),
        history=stacked_history(trained, list(found)),
        spectra=models.spectra_over_training(trained, to_interaction),
        fourier=fourier.reset_index("member").reset_index(drop=True),
        lookup=pd.DataFrame([structure(lookup_matrices(*train))]),
        shares=np.stack([waves.shares for waves in found.values()]),
        vectors=np.stack([waves.vectors for waves in found.values()]),
    )
    return pd.DataFrame(_row(trained, record, index) for index in range(len(trained.members))), record


def _waves(trained: Trained, index: int) -> Waves:
    forms = {epoch: to_interaction(weights) for epoch, weights in weights_by_epoch(trained, index).items()}
    rows, shares = [], []
    for epoch, form in forms.items():
        matrices = _matrices(form)
        rows.append({"epoch": epoch, **structure(matrices)})
        shares.append(fourier_shares(matrices))
    vectors = [leading_vectors(wave_matrices(_matrices(forms[epoch]))) for epoch in (min(forms), max(forms))]
    return Waves(pd.DataFrame(rows), np.array(shares, np.float32), np.array(vectors, np.float32))


def _matrices(form: Interaction) -> np.ndarray:
    return np.asarray(form.matrices(), np.float64)


def _row(trained: Trained, record: GrokkingRecord, index: int) -> dict[str, Any]:
    if trained.diverged(index):
        return {**trained.members[index], "diverged": True}
    history = trained.history(index)
    at_end = f"member == {index} and epoch == {trained.epochs(index)}"
    return {
        **trained.members[index],
        "train_accuracy": float(history["train_accuracy"][-1]),
        "test_accuracy": float(history["test_accuracy"][-1]),
        "memorised_at": _first_epoch_learned(history["train_accuracy"]),
        "generalised_at": _first_epoch_learned(history["test_accuracy"]),
        **record.fourier.query(at_end)[record.lookup.columns].iloc[0],
        "effective_rank": record.spectra.outputs.query(at_end)["effective_rank"].mean(),
        "seed_similarity": record.spectra.models.query(at_end)["control"].item(),
        "diverged": False,
    }


def _first_epoch_learned(accuracy: np.ndarray) -> float:
    learned = np.flatnonzero(accuracy >= LEARNED)
    return learned[0] + 1.0 if learned.size else np.nan
