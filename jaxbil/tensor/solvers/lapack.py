"""The leading eigenpairs of one matrix, on the host, without computing the other eigenvectors.

LAPACK's drivers for a subset take one end of the spectrum, and the leaders lie at both. So this runs their steps:
reduce to a tridiagonal matrix, find all its eigenvalues, find the wanted eigenvectors, and rotate those back.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_lapack

_BLOCK = 64  # columns of workspace, for the blocked algorithms
_ORTHOGONAL = 1e-3  # vectors this close to orthonormal become so, to rounding, in one correction


def applies(width: int, k: int) -> bool:
    """Whether this beats finding all eigenvectors, and LAPACK takes C's `int`, as it does in SciPy's own builds."""
    takes_int = LowLevelCallable.from_cython(cython_lapack, "ssterf").signature.startswith("void (int *")
    return width >= 128 and k <= width // 4 and takes_int


def cost(width: int, k: int) -> float:
    """In floating-point operations at matmul speed, fitted to LAPACK's times."""
    return 2.5 * width**3 + 1500 * width**2 + k * (4000 * width + 4 * width**2)


def leading_pairs(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` eigenvalues of largest magnitude, and their eigenvectors as rows."""
    if (pairs := _by_inverse_iteration(matrix, k)) is not None:
        return pairs
    values, vectors = np.linalg.eigh(matrix)
    leaders = np.argsort(-np.abs(values))[:k]
    return values[leaders], vectors.T[leaders]


def _by_inverse_iteration(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray] | None:
    """None where that fails, as it may on a tight cluster of eigenvalues."""
    n = len(matrix)
    call = functools.partial(_call, matrix.dtype)
    reflectors = matrix.copy()
    diagonal, beside, scales = np.empty((3, n), matrix.dtype)
    work = np.empty(_BLOCK * (n + _BLOCK + 1), matrix.dtype)
    call("sytrd", b"U", n, reflectors, n, diagonal, beside, scales, work, len(work))

    values = diagonal.copy()
    if not call("sterf", n, values, beside.copy()):
        return None
    values = np.sort(values[np.argsort(-np.abs(values))[:k]])

    vectors = np.empty((k, n), matrix.dtype)
    blocks = np.ones(n, np.intc)  # the matrix is one block, which ends at row n
    indices, failures = np.empty((2, n), np.intc)
    if not call("stein", n, diagonal, beside, k, values, blocks, n * blocks, vectors, n, work, indices, failures):
        return None
    call("ormtr", b"L", b"U", b"N", n, k, reflectors, n, scales, vectors, n, work, len(work))

    errors = vectors @ vectors.T - np.eye(k, dtype=matrix.dtype)
    return (values, vectors - errors @ vectors / 2) if np.abs(errors).max() < _ORTHOGONAL else None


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
