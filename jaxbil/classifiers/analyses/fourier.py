"""How far a net for addition modulo p is made of waves.

`matrices` are its interaction matrices, [p answers, 2p, 2p], over the one-hot a followed by the one-hot b.
Frequencies run from 1 to p // 2, since k and p - k are the same wave.
"""

import numpy as np


def structure(matrices: np.ndarray) -> dict[str, float]:
    return {
        "fourier_share": fourier_shares(matrices).sum(),
        "wave_purity": _purity(wave_matrices(matrices)),
        "answer_purity": _purity(matrices),
    }


def lookup_matrices(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Those of a table that knows the answers to these examples and to no other, less their mean."""
    p = x.shape[1] // 2
    a, b = x.reshape(-1, 2, p).argmax(-1).T
    matrices = np.zeros((p, 2 * p, 2 * p))
    matrices[y, a, p + b] = matrices[y, p + b, a] = 0.5
    return matrices - matrices.mean(0)


def fourier_shares(matrices: np.ndarray) -> np.ndarray:
    """For each frequency k, the share of the logits' power in waves of `k * (a + b - answer)`, over all pairs.

    The shares add up to 1 only if the logits depend on nothing but `a + b - answer`.
    """
    p = len(matrices)
    squares = np.diagonal(matrices, axis1=1, axis2=2)
    logits = squares[:, :p, None] + squares[:, None, p:] + 2 * matrices[:, :p, p:]
    power = np.abs(np.fft.fftn(logits)) ** 2
    k = np.arange(p)
    return _ratio(_folded(power[-k, k, k]), power.sum())


def wave_matrices(matrices: np.ndarray) -> np.ndarray:
    """For each frequency k, the matrix of the logits weighted by `cos(2 pi k answer / p)`."""
    p = len(matrices)
    waves = np.cos(2 * np.pi * np.outer(np.arange(1, p // 2 + 1), np.arange(p)) / p)
    return np.tensordot(waves, matrices, 1)


def _purity(matrices: np.ndarray) -> float:
    """The share of an eigenvector's power at its strongest frequency: the mean, weighted by squared eigenvalues."""
    values, vectors = np.linalg.eigh(matrices)
    p = matrices.shape[-1] // 2
    halves = vectors.transpose(0, 2, 1).reshape(*values.shape, 2, p)
    power = np.sum(np.abs(np.fft.fft(halves)) ** 2, axis=2) / p
    return float(_ratio(np.sum(values**2 * _folded(power).max(-1)), np.sum(values**2)))


def leading_vectors(matrices: np.ndarray) -> np.ndarray:
    """Each matrix's eigenvector of largest eigenvalue."""
    return np.linalg.eigh(matrices).eigenvectors[..., -1]


def _folded(power: np.ndarray) -> np.ndarray:
    """From frequencies 0 to p - 1, along the last axis."""
    p = power.shape[-1]
    k = np.arange(1, p // 2 + 1)
    return power[..., k] + power[..., p - k] * (2 * k < p)


def _ratio(part: np.ndarray, whole: float) -> np.ndarray:
    """NaN for a net that decay has brought to zero."""
    return part / (whole or np.nan)
