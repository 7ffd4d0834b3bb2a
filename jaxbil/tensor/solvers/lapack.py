"""The leading eigenpairs of symmetric matrices, on the host, without computing the other eigenvectors.

LAPACK's drivers for a subset take one end of the spectrum, and the leaders lie at both. So this runs their steps:
reduce to a tridiagonal matrix, find its leading eigenpairs, and rotate their vectors back.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_lapack

from jaxbil.tensor.solvers import tridiagonal

_BLOCK = 64  # columns of workspace, for the blocked algorithms
_NEARLY_ORTHONORMAL = 0.1  # correcting more than this would magnify the vectors' residuals


def applies(width: int, k: int) -> bool:
    """Whether this beats finding all eigenvectors, and LAPACK takes C's `int`, as it does in SciPy's own builds."""
    takes_int = LowLevelCallable.from_cython(cython_lapack, "sstein").signature.startswith("void (int *")
    return width >= 128 and k <= width // 4 and takes_int


def cost(width: int, k: int) -> float:
    """In floating-point operations at matmul speed, fitted to measured times."""
    return 2.5 * width**3 + 700 * width**2 + k * (3000 * width + 4 * width**2)


def leading_pairs(matrices: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each matrix's `k` eigenvalues of largest magnitude, and their eigenvectors as rows."""
    count, n, _ = matrices.shape
    call = functools.partial(_call, matrices.dtype)
    reflectors = matrices.copy()
    diagonals, besides, scales = np.empty((3, count, n), matrices.dtype)
    work = np.empty(_BLOCK * (n + _BLOCK + 1), matrices.dtype)
    for i in range(count):
        call("sytrd", b"U", n, reflectors[i], n, diagonals[i], besides[i], scales[i], work, len(work))

    values, vectors = tridiagonal.leading_pairs(diagonals, besides[:, :-1], k)
    for i in range(count):
        if _made_orthonormal(vectors[i]) or _by_inverse_iteration(diagonals[i], besides[i], values[i], vectors[i]):
            call("ormtr", b"L", b"U", b"N", n, k, reflectors[i], n, scales[i], vectors[i], n, work, len(work))
        else:
            values[i], vectors[i] = _from_all_pairs(matrices[i], k)
    return values, vectors


def _from_all_pairs(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    leaders = np.argsort(-np.abs(values))[:k]
    return values[leaders], vectors.T[leaders]


def _by_inverse_iteration(diagonal: np.ndarray, beside: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> bool:
    """Fill `vectors` in a slower way, which keeps those of a cluster apart. It may still fail on a tight one."""
    k, n = vectors.shape
    blocks = np.ones(n, np.intc)  # the matrix is one block, which ends at row n
    scratch = (np.empty(5 * n, vectors.dtype), *np.empty((2, n), np.intc))
    found = _call(vectors.dtype, "stein", n, diagonal, beside, k, values, blocks, n * blocks, vectors, n, *scratch)
    return found and _made_orthonormal(vectors)


def _made_orthonormal(vectors: np.ndarray) -> bool:
    """Correct the rows in place, unless they are far from orthonormal. Each correction squares their error."""
    while True:
        errors = vectors @ vectors.T - np.eye(len(vectors), dtype=vectors.dtype)
        error = np.linalg.norm(errors)
        if not error < _NEARLY_ORTHONORMAL:
            return False
        vectors -= errors @ vectors / 2
        if np.abs(errors).max() ** 2 < np.finfo(vectors.dtype).eps:
            return True


def _call(dtype: np.dtype, name: str, *arguments: bytes | int | np.ndarray) -> bool:
    """Whether the routine succeeded. Fortran takes every argument by its address."""
    info = ctypes.c_int()
    addresses = [
        value.ctypes if isinstance(value, np.ndarray) else value if isinstance(value, bytes) else _address(value)
        for value in arguments
    ]
    _routine(("s" if dtype == np.float32 else "d") + name)(*addresses, ctypes.byref(info))
    return info.value == 0


def _address(number: int) -> object:
    return ctypes.byref(ctypes.c_int(number))


@functools.cache
def _routine(name: str) -> Callable[..., None]:
    """SciPy's Python wrappers hold the interpreter's lock, which would leave all cores but one idle."""
    routine = LowLevelCallable.from_cython(cython_lapack, name)
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(routine.function, routine.signature.encode())
    return ctypes.CFUNCTYPE(None)(pointer)
