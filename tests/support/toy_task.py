"""A noisy regression for the engine's tests, which need no real model."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxbil import sweep
from jaxbil.sweep.group import Group

_X = np.random.default_rng(0).standard_normal((70, 5)).astype(np.float32)
_TERMS = (_X * np.arange(5, dtype=np.float32)).T
# Stored runs hold this data's checksum, so the order of the sum is fixed. A matrix product rounds differently by CPU.
DATA = {"x": _X, "y": ((_TERMS[0] + _TERMS[1]) + (_TERMS[2] + _TERMS[3]) + _TERMS[4]) / 5}


def toy_task(width=3, epochs=4, optimizer=optax.adam):
    def error(weights, x, y):
        return jnp.mean(((x @ weights["w"]).sum(1) - y) ** 2)

    return sweep.Task(
        init=lambda key, hyper: {"w": jax.random.normal(key, (5, width)) / 4},
        draw=lambda key, data, rows: (data["x"][rows], data["y"][rows], jax.random.normal(key, (16, 5))),
        loss=lambda weights, batch, hyper: error(weights, batch[0] + hyper["noise"] * batch[2], batch[1]),
        optimizer=lambda hyper: optimizer(hyper["rate"]),
        evaluate=lambda weights, data, hyper: {"error": error(weights, data["x"], data["y"])},
        examples=70,
        batch_size=16,
        epochs=epochs,
    )


def masked_task(batch_axis):
    """Its loss is no mean of the examples' losses, so averaging the gradients of a batch's parts would be wrong."""

    def loss(weights, batch, hyper):
        x, y, noise = batch
        errors = ((x - x.mean(0) + hyper["noise"] * noise) @ weights["w"]).sum(1) - y
        return jnp.sum(errors**2 * (y > 0)) / (1 + jnp.sum(y > 0))

    return dataclasses.replace(toy_task(), loss=loss, batch_axis=batch_axis)


@contextlib.contextmanager
def interrupted():
    """Ctrl-C in the training within, after its first epoch and checkpoint."""
    advance = Group.advance

    def first_epoch_only(group, *arguments):
        if group.epochs_done:
            raise KeyboardInterrupt
        advance(group, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Group, "advance", first_epoch_only)
        yield


def train(members, task=None, **options):
    return sweep.train(task or toy_task(), members, DATA, progress=False, **options)
