"""The steps that the image studies share, before and after training."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.datasets.catalog import describe
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.loading import Data, load_dataset
from jaxbil.classifiers.studies.images_config import DATA_KEYS, ImageSettings
from jaxbil.errors import ConfigError, DataError, InputError, StorageError, suggest
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import release_free_memory
from jaxbil.storage.files import read_json
from jaxbil.storage.store import Arrays
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.claims import Claim, Protocol
from jaxbil.study.config import Settings
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings, Work
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Member

C = TypeVar("C", bound=ImageSettings)

NOT_MNIST = "the data is not the full MNIST"


def load_examples(config: C, given: Data | None, *, allow_table: bool = False) -> tuple[C, Dataset]:
    """The config's data set, or the one `given` in its place, with a config that names the one in use."""
    data = load_dataset(
        config.dataset if given is None else given,
        label=config.label,
        image_size=config.image_size,
        drop_columns=config.drop_columns,
        encoding=config.encoding,
    )
    if len(data.classes) < 2:
        raise DataError(f"{data.name} has a single class. A classifier needs at least two.")
    if data.features and not allow_table:
        raise DataError(f"{data.name} is a table of features, and this study is of images. Use vision.py for it.")
    return config.replace(dataset=data.name), data


def claim_for_data(
    workspace: Workspace,
    config: Settings,
    data: Dataset,
    others: Mapping[str, Dataset] | None = None,
    **fingerprints: str,
) -> None:
    """`steps.claim` by the examples, names and units of the data, and of the `others` under their config keys."""
    sets = {"data": data, **(others or {})}
    meaning = {name: value for key, own in sets.items() for name, value in _meaning(key, describe(own)).items()}
    examples = {f"{key}_fingerprint": own.fingerprint for key, own in sets.items()}
    recorded = hosts.from_lead(lambda: _recorded_meaning(workspace))
    steps.claim(workspace, config, {**examples, **meaning, **fingerprints}, if_absent={**meaning, **recorded})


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


def mnist_protocol(config: ImageSettings, paper: ImageSettings, data: Dataset, *ignored: str) -> Protocol:
    is_mnist = describe(data)["recognised_as"] == "mnist"
    return Protocol(config, paper, (*DATA_KEYS, *ignored), () if is_mnist else (NOT_MNIST,))


def finished_members(trained: Trained, progress: bool) -> Iterator[tuple[int, Member, Arrays]]:
    """The place, settings and weights of each member that did not diverge."""
    finished = [index for index in range(len(trained.members)) if not trained.diverged(index)]
    if not finished:
        raise InputError("Every model diverged. Lower learning_rate, and pass --overwrite.")
    for index in tqdm(finished, "Measuring", unit="model", disable=not progress):
        yield index, trained.members[index], trained.weights(index)
        release_free_memory()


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


def data_facts(data: Dataset) -> dict[str, Any]:
    """With the baseline of every accuracy: `majority` is the commonest class's share of the test examples."""
    return {**describe(data), "majority": majority_share(data)}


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
