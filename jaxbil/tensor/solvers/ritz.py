"""When Lanczos may stop, judged from each output's small projected matrix."""

import numpy as np

from jaxbil.resources import cpu_cores, in_threads

_FIRST_CHECK = 2
_BATCH = 32


class RitzMonitor:
    """Tracks a chunk of outputs.

    Attributes:
        weights: the leading Ritz vectors in terms of the basis, [outputs, steps, block, k].
        settled: whether each output has converged.
        steps_taken: how many blocks of its basis each output's weights use.
    """

    def __init__(self, outputs: int, steps: int, block: int, k: int, width: int, tolerance: float) -> None:
        self.k, self.width, self.tolerance = k, width, tolerance
        self.weights = np.zeros((outputs, steps, block, k), np.float64)
        self.settled = np.zeros(outputs, bool)
        self.steps_taken = np.zeros(outputs, int)
        self._diagonal, self._below = np.zeros((2, outputs, steps, block, block))
        self._step = 0
        self._next_check = np.full(outputs, _FIRST_CHECK)
        self._excess = np.full(outputs, np.log(1 / tolerance))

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
        projected = np.zeros((len(slots), step, block, step, block))
        at = np.arange(step)
        projected[:, at, :, at] = self._diagonal[slots, :step].swapaxes(0, 1)
        projected[:, at[1:], :, at[:-1]] = self._below[slots, : step - 1].swapaxes(0, 1)
        values, vectors = np.linalg.eigh(projected.reshape(len(slots), step * block, -1), UPLO="L")
        residuals = np.linalg.norm(self._below[slots, step - 1] @ vectors[:, -block:], axis=1)
        # A lone eigenvector holds block / width of the start block's weight, and a cluster that many times more.
        multiplicity = np.sum(vectors[:, :block] ** 2, axis=1) * self.width / block
        leaders = np.argsort(-np.abs(values), axis=1)[:, :k]
        excess = np.log(np.maximum(shortfall(values, residuals, multiplicity, leaders) / self.tolerance, 1e-9))

        chosen = np.take_along_axis(vectors, leaders[:, None], axis=2)
        self.weights[slots, :step] = chosen.reshape(len(slots), step, block, k)
        self.settled[slots] = excess <= 0
        # A check costs about as much as a step, so skip most of the steps that the recent rate says remain.
        rate = np.maximum((self._excess[slots] - excess) / (step - self.steps_taken[slots]), 0.3)
        wait = np.clip(np.floor(0.85 * excess / rate), 1, max(1, step // 2))
        self._next_check[slots] = np.minimum(step + wait, most_steps)
        self._excess[slots], self.steps_taken[slots] = excess, step


def shortfall(values: np.ndarray, residuals: np.ndarray, multiplicity: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Per output, how far the leading Ritz pairs may be from the truth, relative to the largest value.

    `values` ascend. Three things must be small: the leaders' residuals; how far the next value at either
    end could rise above the last leader; and the distance at which an eigenvalue could hide behind a
    cluster, whose Ritz vector dilutes that eigenvalue's share of the residual.
    """
    sizes = np.abs(values)
    doubt = residuals * np.clip(multiplicity / 4, 1, 4 * np.sqrt(multiplicity) + 1)
    leading = np.take_along_axis(sizes, leaders, 1)
    negatives = np.sum(np.take_along_axis(values, leaders, 1) < 0, axis=1)
    rivals = np.stack([negatives, values.shape[1] - 1 - (leaders.shape[1] - negatives)], axis=1)
    overtaking = np.take_along_axis(sizes + doubt, rivals, 1).max(1) - leading[:, -1]
    worst = np.maximum(np.take_along_axis(doubt, leaders, 1).max(1), overtaking)
    return worst / np.maximum(leading[:, 0], np.finfo(np.float32).tiny)
