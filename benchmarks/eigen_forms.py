"""The forms that eigen.py decomposes. As `eigen_forms.py KIND COUNT ...`, it times them without torch."""

import sys
import time

import jax
import numpy as np
import optax

import jaxbil
from jaxbil import Interaction, sweep

WIDTH, HIDDEN = 1024, 4096


def gaussian(outputs: int) -> Interaction:
    rng = np.random.default_rng(0)
    shapes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (outputs, HIDDEN)]
    return Interaction(*(rng.standard_normal(shape, np.float32) for shape in shapes))


def spiked(outputs: int) -> Interaction:
    """A Gaussian bulk, and per output two more eigenvalues of random sign, just over twice the bulk's largest."""
    rng, spikes = np.random.default_rng(1), 64
    left, right, out = (np.array(array) for array in jax.tree.leaves(gaussian(outputs)))
    left[:spikes] = right[:spikes] = np.linalg.qr(rng.standard_normal((WIDTH, spikes)))[0].T
    out[:, :spikes] = 0
    bulk = np.abs(jaxbil.decompose(Interaction(left, right, out[:4]), 1, progress=False).values).mean()
    for row in out:
        # The bulk pushes a spike outwards by about a tenth of the bulk's radius.
        row[rng.choice(spikes, 2, replace=False)] = bulk * rng.choice([-1, 1], 2) * rng.uniform(2, 2.2, 2)
    return Interaction(left, right, out)


def trained(outputs: int) -> Interaction:
    """A bilinear layer of this size, briefly trained to restore noisy digits; the outputs are its central pixels."""
    images = jaxbil.load_dataset("mnist_sample").train.x.reshape(-1, 28, 28)
    x = np.pad(images, ((0, 0), (2, 2), (2, 2))).reshape(-1, WIDTH)
    pixels = np.argsort(-x.var(0))[:outputs]
    shapes = {"left": (HIDDEN, WIDTH), "right": (HIDDEN, WIDTH), "out": (outputs, HIDDEN)}
    task = sweep.Task(
        init=lambda key, hyper: {
            name: jax.random.uniform(jax.random.fold_in(key, i), shape, minval=-1) / shape[1] ** 0.5
            for i, (name, shape) in enumerate(shapes.items())
        },
        draw=lambda key, x, rows: (x[rows] + 0.5 * jax.random.normal(key, (len(rows), WIDTH)), x[rows][:, pixels]),
        loss=lambda weights, batch, hyper: optax.l2_loss(Interaction(**weights)(batch[0]), batch[1]).mean(),
        optimizer=lambda hyper: optax.adamw(1e-3, weight_decay=1.0),
        examples=len(x),
        batch_size=128,
        epochs=3,
    )
    return Interaction(**sweep.train(task, [{"seed": 0}], x, progress=False).weights(0))


if __name__ == "__main__":
    make = {"gaussian": gaussian, "spiked": spiked}[sys.argv[1]]
    for number, count in enumerate(sys.argv[2:]):
        form = make(int(count))
        if number == 0:
            jaxbil.decompose(form, 2, progress=False)  # compiles
        started = time.perf_counter()
        spectrum = jaxbil.decompose(form, 2, progress=False)
        print(time.perf_counter() - started)
        if not spectrum.converged.all():
            sys.exit("Some outputs did not converge.")
