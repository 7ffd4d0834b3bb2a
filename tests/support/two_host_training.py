"""Training that tests/sweep/test_hosts.py runs on two hosts, as `python THIS FOLDER HOST_OPTIONS`, and by itself."""

import argparse
import dataclasses
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
from families import TINY
from jax.experimental import multihost_utils
from toy_task import interrupted, masked_task, toy_task, train

from jaxbil import load_transformer, sweep
from jaxbil.cli.hosts import add_options, joined
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.saes.training import SAETrainer
from jaxbil.language.text.documents import TextSample
from jaxbil.runtime import hosts
from jaxbil.sweep.group import Group

PIECE_BYTES = 2048
SWEEPS = {
    "stopping": (
        sweep.grid(seed=range(5), rate=[0.01, 0.1], noise=[0.1]),
        dataclasses.replace(toy_task(epochs=12), stop=lambda history, epoch: history["error"][epoch] < 0.1),
    ),
    "split": (sweep.grid(seed=[3], rate=[0.1], noise=[0.3]), masked_task(batch_axis=0)),
}


def train_sweep(name, disk):
    with sweep.claim(disk / name, {}) as folder:
        return train(*SWEEPS[name], folder=folder)


def begin(disk):
    for name in SWEEPS:
        with interrupted():
            train_sweep(name, disk)


def replace(disk):
    """The step at which an interrupted replacement of a finished sweep resumed."""
    members, task = SWEEPS["split"]
    with interrupted(), sweep.claim(disk / "split", {"new": True}, overwrite=True) as folder:
        train(members, task, folder=folder)
    with sweep.claim(disk / "split", {"new": True}) as folder:
        return train(members, task, folder=folder).resumed_from_step


def weights_of(trained):
    return np.stack([trained.weights(index)["w"] for index in range(len(trained.members))])


def train_all(disk):
    found = {"resumed steps and devices": []}
    for name in SWEEPS:
        trained = train_sweep(name, disk)
        found["resumed steps and devices"].append((trained.resumed_from_step, trained.devices))
        found[f"{name} weights"] = weights_of(trained)
        found[f"{name} epochs"] = [trained.epochs(index) for index in range(len(trained.members))]

    lm = load_transformer(TINY / "llama")
    documents = np.random.default_rng(0).integers(0, lm.config.n_vocab, (320, 17), np.int32)
    sample = TextSample(list(documents), np.arange(len(documents)), 17)
    settings = SAESettings(sae_expansion=2, sae_k=4, sae_epochs=1, sae_batch_size=128, sae_learning_rate=0.01)
    # With so little patience some latents are dead at every step, by counts over the whole batch.
    with mock.patch("jaxbil.language.saes.task._PATIENCE", 1), sweep.claim(disk / "saes", {}) as folder:
        trainer = SAETrainer(settings, lm.config.d_model, sample.tokens)
        trainer.run(lm, 1, sample, folder.stages, folder.path, memory_budget=None, progress=False)
        saes = trainer.saved(folder.path)
    return {**found, "SAE decoders": np.stack([sae.weights()["decoder"] for sae in (saes.sae_in, saes.sae_out)])}


def main(disk):
    messages = []
    in_visits = []
    broadcast = multihost_utils.broadcast_one_to_all
    advance = Group.advance

    def watched(group, *arguments):
        before = len(messages)
        advance(group, *arguments)
        in_visits.extend(messages[before:] if group.epochs_left else [])

    hosts._PIECE_BYTES = PIECE_BYTES
    multihost_utils.broadcast_one_to_all = lambda piece, *rest: messages.append(piece.nbytes) or broadcast(piece, *rest)
    Group.advance = watched
    begin(disk.parent / "begun")
    found = train_all(disk)
    found.update({"largest message": max(messages), "messages in the visits before the last": len(in_visits)})
    found["replacement resumed from"] = replace(disk)
    disk.mkdir(exist_ok=True)
    (disk / "found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("disk", type=Path)
    add_options(parser)
    options = parser.parse_args()
    with joined(options):
        main(options.disk)
