"""The transfer study's data, members and accuracies."""

import dataclasses
from typing import Any

import numpy as np

from jaxbil import sweep
from jaxbil.data.centring import centred
from jaxbil.data.dataset import Dataset
from jaxbil.data.loading import load_dataset
from jaxbil.errors import DataError
from jaxbil.experiments.images.study import ImageStudy, member_table, sound_members
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.study import Findings
from jaxbil.experiments.transfer.claims import judge
from jaxbil.experiments.transfer.config import TransferConfig
from jaxbil.experiments.transfer.similarity import DISSIMILAR, SIMILAR, similarity_tables
from jaxbil.experiments.vision.config import Regime, members
from jaxbil.models.bilinear_mlp import BilinearMLP

_BOX = 20 / 28  # MNIST's digits fill a 20-pixel box in a 28-pixel frame


class TransferStudy(ImageStudy):
    shapes = ("source",)

    def __init__(self, config: TransferConfig, data: Dataset) -> None:
        super().__init__(config, data)
        given = {"main": data, **{key: load_dataset(getattr(config, key)) for key in ("digits", "letters", "usps")}}
        for key, other in given.items():
            needed = {pair[key == "letters"] for pair in (*SIMILAR, *DISSIMILAR)}
            if (
                len(other.image_shape) != 2
                or not needed <= set(other.classes)
                or (key != "letters" and other.classes != data.classes)
            ):
                raise DataError(f"{other.name} must hold grey images of the classes {', '.join(sorted(needed))}.")
            self.identity["data_fingerprint" if key == "main" else f"{key}_fingerprint"] = other.fingerprint
        self.data_record["notes"] = [f"{other.name}: {note}" for other in given.values() for note in other.notes]
        self.subsets = [f"{other.name} is not the official data" for other in list(given.values())[1:] if other.notes]

        self.sets = {key: centred(other, data.image_shape) for key, other in given.items()}
        self.sets["usps_box"] = centred(
            given["usps"], data.image_shape, tuple(round(_BOX * side) for side in data.image_shape)
        )
        self.data = self.sets["main"]
        full = {"full": Regime(noise=config.noise, weight_decay=config.weight_decay)}
        regimes = {"main": {"none": Regime(), **full}, "digits": full, "letters": full}
        self.members = [{"source": key, **member} for key, own in regimes.items() for member in members(config, own)]
        self.arrays = {key: (self.sets[key].train, self.sets[key].test) for key in regimes}

        def make_task(source: str) -> sweep.Task:
            task = mlp_task(config, self.sets[source], noisy=config.noise > 0)
            return dataclasses.replace(
                task,
                draw=lambda key, arrays, rows: task.draw(key, arrays[source], rows),
                evaluate=lambda weights, arrays, hyper: task.evaluate(weights, arrays[source], hyper),
            )

        self.task = make_task

    def measure(self, trained: sweep.Trained, progress: bool) -> Findings:
        measures, models = {}, {}
        for index, member, weights in sound_members(trained, progress):
            model = BilinearMLP.from_weights(weights)
            measures[index] = {} if member["source"] == "letters" else self._transfer(model)
            if member["regime"] == "full":
                models[member["source"], member["seed"]] = model
        table = member_table(trained, measures)
        tables, arrays = similarity_tables(models, self.data.classes, self.sets["letters"].classes)
        return Findings(
            table, arrays, judge(table, tables, (*self.differences("digits", "letters", "usps"),), self.subsets), tables
        )

    def _transfer(self, model: BilinearMLP) -> dict[str, Any]:
        chosen = {key: np.asarray(model(data.test.x)).argmax(-1) for key, data in self.sets.items()}
        row = {f"on_{key}": np.mean(chosen[key] == data.test.y) for key, data in self.sets.items() if key != "letters"}
        letters, digits = self.sets["letters"], self.data.classes
        for digit, letter in SIMILAR:
            answers = chosen["letters"][letters.test.y == letters.classes.index(letter)]
            shares = np.bincount(answers, minlength=len(digits)) / max(1, len(answers))
            row[f"{letter}_as_{digit}"] = shares[digits.index(digit)]
            row[f"{letter}_lead"] = shares[digits.index(digit)] - np.delete(shares, digits.index(digit)).max()
        return row
