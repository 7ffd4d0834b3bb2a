"""When Lanczos may stop, judged from each output's small projected matrix.

Small residuals show that the pairs found are eigenpairs, not that they are the largest: an eigenvector
that the random start nearly misses surfaces late. So an output also runs until that has become unlikely.
"""

import math

import numpy as np

from jaxbil.resources import cpu_cores, in_threads
from jaxbil.tensor.solvers.problem import Problem

_FIRST_CHECK = 2
_BATCH = 16


class RitzMonitor:
    """Tracks a chunk of outputs.

    Attributes:
        weights: the leading Ritz vectors in terms of the basis, [outputs, steps, block, k].
        settled: whether each output has converged.
        steps_taken: how many blocks of its basis each output's weights use.
    """

    def __init__(self, problem: Problem, outputs: int, steps: int, block: int) -> None:
        self.problem = problem
        self.weights = np.zeros((outputs, steps, block, problem.k))
        self.settled = np.zeros(outputs, bool)
        self.steps_taken = np.zeros(outputs, int)
        self._diagonal, self._below = np.zeros((2, outputs, steps, block, block))
        self._step = 0
        self._next_check = np.full(outputs, _FIRST_CHECK)
        self._excess = np.full(outputs, -math.log(min(problem.tolerance, problem.risk)))

    def active(self) -> np.ndarray:
        return np.flatnonzero(~self.settled)

    def record(self, slots: np.ndarray, diagonal: np.ndarray, below: np.ndarray) -> None:
        """Take one step's blocks, and check the outputs that are due."""
        # A NaN must not reach LAPACK. The measured residual exposes whatever comes of it.
        self._diagonal[slots, self._step], self._below[slots, self._step] = np.nan_to_num((diagonal, below))
        self._step += 1
        due = np.flatnonzero(~self.settled & (self._next_check <= self._step))
        list(in_threads(self._check, [due[i : i + _BATCH] for i in range(0, len(due), _BATCH)], cpu_cores()))

    def _check(self, slots: np.ndarray) -> None:
        step, (_, most_steps, block, k) = self._step, self.weights.shape
        below, at = self._below[slots, :step], np.arange(step)
        projected = np.zeros((len(slots), step, block, step, block))
        projected[:, at, :, at] = self._diagonal[slots, :step].swapaxes(0, 1)
        projected[:, at[1:], :, at[:-1]] = below[:, :-1].swapaxes(0, 1)
        values, vectors = np.linalg.eigh(projected.reshape(len(slots), step * block, -1), UPLO="L")
        top = np.maximum(np.abs(values).max(1, keepdims=True), 1e-100)
        values, below = values / top, below / top[..., None, None]
        residuals = below[:, -1] @ vectors[:, -block:]
        leaders = np.argsort(-np.abs(values), axis=1)[:, :k]
        worst = np.take_along_axis(np.linalg.norm(residuals, axis=1), leaders, 1).max(1)
        excess = np.maximum(
            np.log(np.maximum(worst, 1e-100) / self.problem.tolerance),
            self._log_risk(values, residuals, below, leaders) - math.log(self.problem.risk),
        )

        self.weights[slots, :step] = np.take_along_axis(vectors, leaders[:, None], 2).reshape(-1, step, block, k)
        self.settled[slots] = excess <= 0
        # A check costs about as much as a step, so skip most of the steps that the recent rate says remain.
        rate = np.maximum((self._excess[slots] - excess) / (step - self.steps_taken[slots]), 0.5)
        wait = np.clip(np.round(0.9 * excess / rate), 1, step)
        self._next_check[slots] = np.minimum(step + wait, most_steps)
        self._excess[slots], self.steps_taken[slots] = excess, step

    def _log_risk(
        self, values: np.ndarray, residuals: np.ndarray, below: np.ndarray, leaders: np.ndarray
    ) -> np.ndarray:
        """Log of the chance that an eigenvalue which belongs among the leaders would still be unseen.

        The Lanczos recurrence confines the overlap of its eigenvector with the start block to an ellipsoid.
        That overlap is normal with variance 1 / width, so the chance is at most the ellipsoid's volume times
        the normal's peak. The best hiding places are just past the last leader, at either end of the
        spectrum, and right on another leader.
        """
        leading, block = np.take_along_axis(values, leaders, 1), below.shape[-1]
        edge = np.abs(leading[:, -1:]) + self.problem.tolerance
        on_leaders = np.copysign(np.maximum(np.abs(leading[:, :-1]), edge), leading[:, :-1])
        gaps = np.maximum(np.abs(np.hstack([edge, -edge, on_leaders])[..., None] - values[:, None]), 1e-12)
        stretches = np.linalg.svd(residuals[:, None] / gaps[:, :, None], compute_uv=False)
        log_axes = np.linalg.slogdet(below)[1].sum(1, keepdims=True) - np.log(gaps).sum(-1)
        log_axes -= np.log1p(stretches**2).sum(-1) / 2
        return log_axes.max(1) + block / 2 * math.log(self.problem.width / 2) - math.lgamma(block / 2 + 1)
