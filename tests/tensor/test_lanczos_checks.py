"""The convergence checks, which run on the device in float32, against plain float64."""

import math

import jax
import numpy as np
import pytest
from helpers import form_with_spectra

from jaxbil.runtime import backends
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.solvers import lanczos, ritz

WIDTH, BLOCK, MOST_STEPS = 150, 2, 30
TOLERANCE, RISK = 1e-3, 1e-5


def block_lanczos(values, seed):
    """The diagonal blocks and those below them, for a diagonal matrix."""
    basis = [np.linalg.qr(np.random.default_rng(seed).standard_normal((WIDTH, BLOCK)))[0]]
    diagonal, below = [], []
    for _ in range(MOST_STEPS):
        images = values[:, None] * basis[-1]
        diagonal.append(basis[-1].T @ images)
        known = np.hstack(basis)
        for _ in range(2):
            images -= known @ (known.T @ images)
        fresh, coupling = np.linalg.qr(images)
        basis.append(fresh)
        below.append(coupling)
    return np.array(diagonal), np.array(below)


def log_risk_by_recurrence(diagonal, below, place):
    """An eigenvector's overlap with block j is `polynomials[j] @ its overlap with the start`, and they sum to 1."""
    polynomials = [np.eye(BLOCK)]
    for step, (block, coupling) in enumerate(zip(diagonal, below, strict=True)):
        earlier = below[step - 1] @ polynomials[-2] if step else 0
        polynomials.append(np.linalg.solve(coupling.T, (place * np.eye(BLOCK) - block) @ polynomials[-1] - earlier))
    log_axes = -np.log(np.linalg.svd(np.vstack(polynomials), compute_uv=False)).sum()
    return log_axes + math.log(math.pi) + math.log(WIDTH / (2 * math.pi))  # a disc's area, and the normal's peak


def reference_excess(diagonal, below):
    steps = len(diagonal)
    projected = np.zeros((steps, BLOCK, steps, BLOCK))
    for step in range(steps):
        projected[step, :, step] = diagonal[step]
        if step:
            projected[step, :, step - 1] = below[step - 1]
    values, vectors = np.linalg.eigh(projected.reshape(steps * BLOCK, -1))
    leaders = np.argsort(-np.abs(values))[:BLOCK]
    first, last = values[leaders]
    residual = np.linalg.norm(below[-1] @ vectors[-BLOCK:, leaders], axis=0).max() / abs(first)
    edge = abs(last) + TOLERANCE * abs(first)
    places = (edge, -edge, math.copysign(max(abs(first), edge), first))
    risk = max(log_risk_by_recurrence(diagonal, below, place) for place in places)
    return max(math.log(residual / TOLERANCE), risk - math.log(RISK))


@pytest.mark.parametrize("backend", [backends.CPU, backends.GPU], ids=lambda backend: backend.name)
def test_the_distance_from_the_goal_matches_the_recurrence_in_float64(backend):
    rng = np.random.default_rng(0)
    spectra = rng.uniform(-1, 1, (12, WIDTH))
    spectra[:, :2] = [[first, second] for first in (1.1, -2, 30) for second in (1, -1.05, 1.1, 1.5)]
    diagonal, below = map(np.array, zip(*map(block_lanczos, spectra, range(12)), strict=True))
    goal = ritz.Goal(math.log(TOLERANCE), math.log(RISK))
    check = jax.jit(ritz.checked, static_argnames=("width", "backend"))
    compared = 0
    for step in range(2, MOST_STEPS + 1):
        taken = (np.arange(MOST_STEPS) < step)[:, None, None]
        projection = ritz.Projection(np.float32(diagonal * taken), np.float32(below * taken))
        before = ritz.at_start(projection, goal, np.ones(12, bool))
        found = np.asarray(check(before, projection, step, goal, width=WIDTH, backend=backend).excess)
        expected = np.array([reference_excess(d[:step], b[:step]) for d, b in zip(diagonal, below, strict=True)])
        unsettled = expected > 0
        np.testing.assert_allclose(found[unsettled], expected[unsettled], atol=0.05)
        assert (found[expected < -0.05] < 0).all()
        compared += unsettled.sum()
    assert 100 < compared < 12 * (MOST_STEPS - 1)


@pytest.mark.parametrize("backend", [backends.CPU, backends.GPU], ids=lambda backend: backend.name)
def test_easy_outputs_do_not_pay_for_hard_ones(backend):
    easy = np.concatenate([[1, -1], np.linspace(-0.1, 0.1, 190)])
    form = form_with_spectra([np.linspace(-1, 1, 192)] + 15 * [easy])
    shared = lanczos._shared(Decomposer(form, 2).problem)
    goal = ritz.Goal(math.log(TOLERANCE), math.log(RISK))
    out = unit_factors(form).out
    *_, steps = lanczos._solve_chunk(shared, out, 15, goal, tile=4, backend=backend)
    *_, alone = lanczos._solve_chunk(shared, out[::-1], 1, goal, tile=4, backend=backend)
    assert steps[0] > 20
    assert 0 < steps[1:15].min() <= steps[1:15].max() == alone[0] < 10
    assert steps[15] == 0  # it only fills the chunk
