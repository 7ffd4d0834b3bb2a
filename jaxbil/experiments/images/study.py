"""The stages that the image studies share."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil import sweep
from jaxbil.data.catalog import describe
from jaxbil.data.dataset import Dataset
from jaxbil.errors import ConfigError, DataError, InputError, suggest
from jaxbil.experiments.images.config import ImageSettings
from jaxbil.resources import release_free_memory
from jaxbil.sweep.folder import RunFolder
from jaxbil.sweep.task import Member

_log = logging.getLogger(__name__)


class ImageStudy:
    """A study sets `members` and `task`, and `shapes` if the task is a function of some settings."""

    members: list[Member]
    task: sweep.Task | Callable[..., sweep.Task]
    shapes: Sequence[str] = ()
    takes_tables = False

    def __init__(self, config: ImageSettings, data: Dataset) -> None:
        if len(data.classes) < 2:
            raise DataError(f"{data.name} has a single class. A classifier needs at least two.")
        if data.features and not self.takes_tables:
            raise DataError(f"{data.name} is a table of features, and this study is of images. Use vision.py for it.")
        self.settings, self.data = config, data
        self.arrays: Any = (data.train, data.test)
        self.model_record: dict[str, Any] = {"kind": "bilinear_mlp"}
        self.data_record = describe(data)
        self.identity = {"data_fingerprint": data.fingerprint}

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> sweep.Trained:
        _log.info("%d models on %s", len(self.members), self.data.name)
        options: dict[str, Any] = {"folder": folder, "memory_budget": memory_budget, "progress": progress}
        return sweep.train(self.task, self.members, self.arrays, shapes=self.shapes, **options)

    def class_number(self, key: str, name: str | int) -> int:
        if str(name) not in self.data.classes:
            raise ConfigError(
                f"{key} is {name!r}, which is no class of {self.data.name}. {suggest(name, self.data.classes)}"
            )
        return self.data.classes.index(str(name))

    def differences(self, *ignored: str) -> tuple[str, ...]:
        """How the data and the config depart from the study's."""
        config, protocol = self.settings, type(self.settings)()
        found = [] if self.data_record["recognised_as"] == "mnist" else ["the data is not the full MNIST"]
        for key in sorted(type(config).model_fields.keys() - {"dataset", "label", "image_size", "seeds", *ignored}):
            if getattr(config, key) != getattr(protocol, key):
                found.append(f"{key} is {getattr(config, key)}, not {getattr(protocol, key)}")
        if len(config.seeds) < len(protocol.seeds):
            found.append(f"{len(config.seeds)} of the {len(protocol.seeds)} seeds needed")
        return tuple(found)


def sound_members(trained: sweep.Trained, progress: bool) -> Iterator[tuple[int, Member, dict[str, np.ndarray]]]:
    """The place, settings and weights of each member that did not diverge."""
    sound = [index for index in range(len(trained.members)) if not trained.diverged(index)]
    if not sound:
        raise InputError("Every model diverged. Lower learning_rate, and pass --overwrite.")
    for index in tqdm(sound, "Measuring", unit="model", disable=not progress):
        yield index, trained.members[index], trained.weights(index)
        release_free_memory()


def member_table(trained: sweep.Trained, measures: dict[int, dict[str, Any]]) -> pd.DataFrame:
    """A row per member, with its last test accuracy. Those without `measures` diverged."""
    rows = []
    for index, member in enumerate(trained.members):
        own = {"accuracy": trained.history(index)["accuracy"][-1], **measures[index]} if index in measures else {}
        rows.append({**member, **{key: float(value) for key, value in own.items()}, "diverged": not own})
    return pd.DataFrame(rows)
