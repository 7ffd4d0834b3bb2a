"""Solved chunks, collected in the order, signs and width of a Spectrum."""

import numpy as np

from jaxbil.tensor.solvers.problem import Solved
from jaxbil.tensor.spectrum import with_fixed_signs


class Result:
    """`basis` is given if the solvers work in a subspace: its orthonormal rows, then enough others to make up `k`."""

    def __init__(
        self, outputs: int, k: int, width: int, dtype: np.dtype, tolerance: float, basis: np.ndarray | None
    ) -> None:
        self.values, self.residuals = np.zeros((2, outputs, k), dtype)
        self.vectors = np.empty((outputs, k, width), dtype)
        self.converged = np.zeros((outputs, k), bool)
        self._tolerance = tolerance
        self._basis = basis

    def add(self, solved: Solved) -> int:
        """Returns how many outputs are now done."""
        outputs = solved.outputs
        found = solved.values.shape[1]
        order = (np.arange(len(outputs))[:, None], np.lexsort((-solved.values, -np.abs(solved.values))))
        vectors = solved.vectors[order]
        if self._basis is not None:
            vectors = vectors @ self._basis[: vectors.shape[-1]]
            self.vectors[outputs, found:] = with_fixed_signs(self._basis[found : self.values.shape[1]])
        self.values[outputs, :found] = solved.values[order]
        self.residuals[outputs, :found] = solved.residuals[order]
        self.vectors[outputs, :found] = with_fixed_signs(vectors)
        self.converged[outputs] = self.residuals[outputs] <= self._tolerance * np.abs(self.values[outputs, :1])
        return int(self.converged[outputs].all(1).sum())
