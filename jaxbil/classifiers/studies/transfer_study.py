"""The transfer study: train on digits and on letters, test across data sets, and compare the interactions."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jaxbil import sweep
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.loading import Data
from jaxbil.classifiers.studies.images import (
    claim_for_data,
    finished_members,
    load_examples,
    majority_share,
    member_table,
    mlp_findings,
    mnist_protocol,
)
from jaxbil.classifiers.studies.images_task import mlp_task
from jaxbil.classifiers.studies.transfer import SIMILAR, compare_models
from jaxbil.classifiers.studies.transfer_claims import judge
from jaxbil.classifiers.studies.transfer_config import TransferConfig
from jaxbil.classifiers.studies.transfer_data import centred_sets, load_others, unofficial_sets
from jaxbil.classifiers.studies.vision.study_config import Regime, members
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.steps import Findings
from jaxbil.sweep.task import Member
from jaxbil.tensor.bilinear_mlp import BilinearMLP

_SOURCES = ("main", "digits", "letters")  # the data sets that are trained on


def run(config: TransferConfig, workspace: Workspace, data: Data | None = None) -> Findings:
    config, main = load_examples(config, data)
    others = load_others(config, main)
    sets = centred_sets(main, others)
    splits = {source: (sets[source].train, sets[source].test) for source in _SOURCES}

    claim_for_data(workspace, config, main, others)
    task = functools.partial(_make_task, config, sets)
    trained = steps.train(workspace, task, _members(config), splits, shapes=["source"])

    measures = {}
    regularised = {}
    for index, member, weights in finished_members(trained, workspace.progress):
        model = BilinearMLP.from_weights(weights)
        if member["source"] != "letters":
            measures[index] = _accuracies(model, sets)
        if member["regime"] == "full":
            regularised[member["source"], member["seed"]] = model
    table = member_table(trained, measures)
    record = compare_models(regularised, main.classes, sets["letters"].classes)

    protocol = mnist_protocol(config, TransferConfig(), main, *others)
    majorities = {key: majority_share(data) for key, data in sets.items()}
    claims = judge(table, record.tests, protocol, unofficial_sets(others), majorities)
    findings = mlp_findings(trained, main, table, record, claims)
    notes = [f"{dataset.name}: {note}" for dataset in (main, *others.values()) for note in dataset.notes]
    return dataclasses.replace(findings, data_facts={**findings.data_facts, "notes": notes})


def _members(config: TransferConfig) -> list[Member]:
    full = {"full": Regime(noise=config.noise, weight_decay=config.weight_decay)}
    regimes = {"main": {"none": Regime(), **full}, "digits": full, "letters": full}
    return [{"source": source, **member} for source in _SOURCES for member in members(config, regimes[source])]


def _make_task(config: TransferConfig, sets: Mapping[str, Dataset], source: str) -> sweep.Task:
    """The engine's data has `(train, test)` for each source."""
    task = mlp_task(config, sets[source], noisy=config.noise > 0)
    return dataclasses.replace(
        task,
        draw=lambda key, splits, rows: task.draw(key, splits[source], rows),
        evaluate=lambda weights, splits, hyper: task.evaluate(weights, splits[source], hyper),
    )


def _accuracies(model: BilinearMLP, sets: Mapping[str, Dataset]) -> dict[str, float]:
    """A digit model's accuracy on each set of digits, and how often it takes letters for the digits like them."""
    answers = {key: np.asarray(model(data.test.x)).argmax(-1) for key, data in sets.items()}
    row = {f"on_{key}": np.mean(answers[key] == data.test.y) for key, data in sets.items() if key != "letters"}
    letters = sets["letters"]
    digits = sets["main"].classes
    for digit, letter in SIMILAR:
        is_letter = letters.test.y == letters.classes.index(letter)
        on_letter = answers["letters"][is_letter]
        shares = np.bincount(on_letter, minlength=len(digits)) / max(1, len(on_letter))
        expected = digits.index(digit)
        row[f"{letter}_as_{digit}"] = shares[expected]
        row[f"{letter}_lead"] = shares[expected] - np.delete(shares, expected).max()
        row[f"others_as_{digit}"] = np.mean(answers["letters"][~is_letter] == expected)
    return row
