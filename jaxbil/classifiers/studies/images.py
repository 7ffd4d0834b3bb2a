"""The steps that the image studies share: loading the data, the task to train, and the table and findings."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from jax import Array

from jaxbil.classifiers.datasets.catalog import describe
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import Data, load_dataset
from jaxbil.classifiers.studies.config import DATA_KEYS, NOT_MNIST, ImageSettings
from jaxbil.errors import ConfigError, DataError, StorageError, suggest
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.files import read_json
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol
from jaxbil.study.config import Settings
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Hyper, Task, Weights
from jaxbil.tensor.bilinear_mlp import BilinearMLP

Splits = tuple[Split, ...]  # to train on, to test on, and if there is one, to validate on
Batch = tuple[Array, Array, Array | None]

C = TypeVar("C", bound=ImageSettings)


def load_examples(
    config: C, given: Data | None, *, allow_table: bool = False, task: str = "classification"
) -> tuple[C, Dataset]:
    """The config's data set, or the one `given` in its place, with a config that names the one in use."""
    data = load_dataset(
        config.dataset if given is None else given,
        label=config.label,
        image_size=config.image_size,
        drop_columns=config.drop_columns,
        encoding=config.encoding,
        task=task,
    )
    if len(data.classes) < 2 and task == "classification":
        raise DataError(f"{data.name} has a single class. A classifier needs at least two.")
    if data.features and not allow_table:
        raise DataError(f"{data.name} is a table of features, and this study is of images. Use vision.py for it.")
    return config.replace(dataset=data.name), data


def lock_for_data(
    workspace: Workspace,
    config: Settings,
    data: Dataset,
    others: Mapping[str, Dataset] | None = None,
    **fingerprints: str,
) -> None:
    """`steps.lock_folder` by the examples, names and units of the data, and of the `others` under their config keys."""
    sets = {"data": data, **(others or {})}
    meaning = {name: value for key, dataset in sets.items() for name, value in _meaning(key, describe(dataset)).items()}
    examples = {f"{key}_fingerprint": dataset.fingerprint for key, dataset in sets.items()}
    recorded = hosts.from_lead(lambda: _recorded_meaning(workspace))
    steps.lock_folder(workspace, config, {**examples, **meaning, **fingerprints}, if_absent={**meaning, **recorded})


def _meaning(key: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `describe` that the fingerprint does not cover."""
    found = {name: facts[name] for name in ("classes", "image_shape", "features") if name in facts}
    if "deviation" in facts:
        # To a billionth of each deviation, since the last bits depend on the order of summation.
        digits = [9 - math.floor(math.log10(deviation)) for deviation in facts["deviation"]]
        found.update({name: list(map(round, facts[name], digits)) for name in ("mean", "deviation")})
    return {f"{key}_{name}": value for name, value in found.items()}


def _recorded_meaning(workspace: Workspace) -> dict[str, Any]:
    """A stored run's config may lack names and units, which its results have."""
    with contextlib.suppress(StorageError, KeyError):  # it has not finished, so nothing bears the old names yet
        return _meaning("data", read_json(workspace.folder.results)["data"])
    return {}


def class_number(data: Dataset, key: str, name: str | int) -> int:
    """The label of the class that the config names under `key`."""
    if str(name) not in data.classes:
        raise ConfigError(f"{key} is {name!r}, which is no class of {data.name}. {suggest(name, data.classes)}")
    return data.classes.index(str(name))


def training_sample(data: Dataset, count: int) -> np.ndarray:
    """At most that many training inputs, evenly spaced, since a file may be sorted by class."""
    return data.train.x[:: -(-len(data.train.x) // count)]


def mlp_task(config: ImageSettings, data: Dataset, *, noisy: bool, bias: bool = False) -> Task:
    def create(rngs: nnx.Rngs) -> BilinearMLP:
        return BilinearMLP(data.train.x.shape[1], len(data.classes), width=config.width, bias=bias, rngs=rngs)

    return classifier_task(config, len(data.train.y), create, BilinearMLP.from_weights, noisy)


def classifier_task(
    config: ImageSettings,
    examples: int,
    create: Callable[[nnx.Rngs], Any],
    rebuild: Callable[[Weights], Any],
    noisy: bool,
) -> Task:
    """The engine's data is `Splits`. A member has `noise`, `weight_decay` and `learning_rate`.

    Where the labels are floats, the model has one output and is trained as a regression on them.
    """
    require_memory(8 * config.width**2, f"One layer of width {config.width}", "Lower width.")

    def draw(key: Array, splits: Splits, rows: Array) -> Batch:
        chosen = rows if len(rows) < examples else ...  # a full batch needs no shuffling
        x, y = (jnp.asarray(array)[chosen] for array in splits[0])
        noise = jax.random.normal(key, x.shape, x.dtype) if noisy else None
        return x, y, noise

    def loss(weights: Weights, batch: Batch, hyper: Hyper) -> Array:
        x, y, noise = batch
        return _loss(rebuild(weights)(x if noise is None else x + hyper["noise"] * noise), y)

    def optimizer(hyper: Hyper) -> optax.GradientTransformation:
        def rate(step: Array) -> Array:
            epoch = step // (examples // config.batch_size)  # the cosine steps once an epoch
            return hyper["learning_rate"] * (1 + jnp.cos(jnp.pi * epoch / config.epochs)) / 2

        return optax.adamw(rate, weight_decay=hyper["weight_decay"])

    def evaluate(weights: Weights, splits: Splits, hyper: Hyper) -> dict[str, Array]:
        model = rebuild(weights)
        test, *validation = [(model(x), y) for x, y in splits[1:]]
        name, score = _score(*test)
        return {"test_loss": _loss(*test), name: score, **{f"validation_{name}": _score(*v)[1] for v in validation}}

    return Task(
        init=lambda key, hyper: create(nnx.Rngs(key)).weights(),
        draw=draw,
        loss=loss,
        optimizer=optimizer,
        evaluate=evaluate,
        examples=examples,
        batch_size=config.batch_size,
        epochs=config.epochs,
        mixed_precision=config.mixed_precision,
    )


def _loss(outputs: Array, y: Any) -> Array:
    return jnp.mean((outputs[:, 0] - y) ** 2) if y.dtype.kind == "f" else _cross_entropy(outputs, y)


def _score(outputs: Array, y: Any) -> tuple[str, Array]:
    if y.dtype.kind == "f":
        # Targets that are all alike get the training targets' variance, so that the score still ranks the models.
        return "r2", 1 - _loss(outputs, y) / jnp.where(jnp.ptp(y) > 0, jnp.var(y), 1)
    return "accuracy", jnp.mean(outputs.argmax(-1) == y)


def _cross_entropy(logits: Array, labels: jax.typing.ArrayLike) -> Array:
    # Classes first, as the model computes them; a mask, since a gather's gradient is a slow scatter.
    logits = logits.T
    chosen = jnp.where(jnp.arange(len(logits))[:, None] == labels, logits, 0).sum(0)
    return jnp.mean(jax.nn.logsumexp(logits, axis=0) - chosen)


def stacked_history(trained: Trained, indices: Sequence[int]) -> dict[str, np.ndarray]:
    """Each metric of those members, as [members, epochs]. A shorter training ends in NaN."""
    histories = [trained.history(index) for index in indices]
    return {name: stacked_with(np.nan, [history[name] for history in histories]) for name in histories[0]}


def stacked_with(filler: float, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of unequal shapes as one, with the `filler` beyond each one's ends."""
    stacked = np.full((len(arrays), *np.max([array.shape for array in arrays], 0)), filler, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked


def accuracy_on(model: Callable[[np.ndarray], Any], split: Split) -> float:
    return float(np.mean(np.asarray(model(split.x)).argmax(-1) == split.y))


def member_table(trained: Trained, measures: Mapping[int, Mapping[str, Any]]) -> pd.DataFrame:
    """A row per member, with its last test accuracy and its `measures`, if it has any."""
    rows = []
    for index, member in enumerate(trained.members):
        row = dict(member)
        if not trained.diverged(index):
            row["accuracy"] = float(trained.history(index)["accuracy"][-1])
            row.update({name: float(value) for name, value in measures.get(index, {}).items()})
        rows.append({**row, "diverged": trained.diverged(index)})
    return pd.DataFrame(rows)


def mnist_protocol(config: ImageSettings, paper: ImageSettings, data: Dataset, *ignored: str) -> Protocol:
    is_mnist = describe(data)["recognised_as"] == "mnist"
    return Protocol(config, paper, (*DATA_KEYS, *ignored), () if is_mnist else (NOT_MNIST,))


def data_facts(data: Dataset) -> dict[str, Any]:
    """With the baseline of every accuracy: `majority` is the commonest class's share of the test examples."""
    return describe(data) if data.task == "regression" else {**describe(data), "majority": majority_share(data)}


def majority_share(data: Dataset) -> float:
    return float(np.bincount(data.test.y).max() / len(data.test.y))


def mlp_findings(
    trained: Trained, data: Dataset, table: pd.DataFrame, record: Any, claims: Sequence[Claim]
) -> Findings:
    """For a sweep of `BilinearMLP`s."""
    return Findings(
        table=table,
        models=[StoredModel("bilinear_mlp")] * len(table),
        record=record,
        data_facts=data_facts(data),
        model_facts={"kind": "bilinear_mlp"},
        claims=claims,
        work=Work.of(trained),
    )
