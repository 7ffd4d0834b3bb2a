"""What eigen.py compares `decompose` with: dense PyTorch, batched JAX, SciPy's Lanczos, and float64 as the truth."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import torch
from measure import on_gpu, to_torch
from scipy.linalg import eigvalsh
from scipy.sparse.linalg import LinearOperator, eigsh

from jaxbil import Interaction
from jaxbil.runtime.resources import cpu_cores

BATCH = 8
GPU_BATCH = 64  # a GPU needs more matrices at once to be busy

Pairs = tuple[np.ndarray, np.ndarray]  # values [outputs, k], and vectors [outputs, k, inputs]


def torch_eigenpairs(form: Interaction, k: int, one_to_a_core: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Builds each matrix and calls `eigh`. With `one_to_a_core`, each core takes whole matrices."""
    left, right, out = (to_torch(array) for array in (form.left, form.right, form.out))
    columns = left.T.contiguous()

    def solve(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        matrices = torch.stack([(columns * row) @ right for row in weights])
        values, vectors = torch.linalg.eigh((matrices + matrices.mT) / 2)
        order = values.abs().argsort(descending=True)[:, :k]
        return values.take_along_dim(order, 1), vectors.take_along_dim(order[:, None], 2).mT

    if one_to_a_core:
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(cpu_cores(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
            kept = list(pool.map(solve, out.split(1)))
        torch.set_num_threads(threads)
    else:
        kept = list(map(solve, out.split(GPU_BATCH if on_gpu() else BATCH)))
    return torch.cat([values for values, _ in kept]), torch.cat([vectors for _, vectors in kept])


@functools.partial(jax.jit, static_argnames="k")
def jax_eigenpairs(form: Interaction, k: int) -> tuple[jax.Array, jax.Array]:
    """The dense method again, through JAX's batched `eigh`, which on a GPU is the faster of the two."""
    matrices = jax.lax.map(lambda row: (form.left.T * row) @ form.right, form.out)
    values, vectors = jnp.linalg.eigh(matrices)
    order = jnp.argsort(-jnp.abs(values))[:, :k]
    return jnp.take_along_axis(values, order, 1), jnp.take_along_axis(vectors.mT, order[..., None], 1)


def dense_baselines(form: Interaction, k: int) -> dict[str, Callable[[], Pairs]]:
    """By name. Targets are against the first: on a CPU the usual way, and on a GPU the fastest known."""

    def with_torch(one_to_a_core: bool) -> Pairs:
        values, vectors = torch_eigenpairs(form, k, one_to_a_core)
        return values.cpu().numpy(), vectors.cpu().numpy()

    usual = {"dense PyTorch": lambda: with_torch(False)}
    if on_gpu():
        return {"JAX's batched eigh": lambda: jax.device_get(jax_eigenpairs(form, k)), **usual}
    return {**usual, "PyTorch with a matrix to each core": lambda: with_torch(True)}


def scipy_eigenpairs(form: Interaction, k: int) -> Pairs:
    """ARPACK's Lanczos on the host, with no matrix built, in float32 and at `decompose`'s own tolerance."""
    sides = np.concatenate([form.left, form.right])
    start = np.random.default_rng(0).standard_normal(form.n_inputs, np.float32)

    def solve(weights: np.ndarray) -> Pairs:
        def product(vector: np.ndarray) -> np.ndarray:
            crossed = (sides @ vector).reshape(2, -1)[::-1] * (weights / 2)
            return crossed.ravel() @ sides

        values, vectors = eigsh(LinearOperator((len(start),) * 2, product, dtype=np.float32), k, v0=start, tol=1e-3)
        order = np.argsort(-np.abs(values))
        return values[order], vectors.T[order]

    found = [solve(weights) for weights in np.asarray(form.out)]
    return np.stack([values for values, _ in found]), np.stack([vectors for _, vectors in found])


class Truth:
    """The form whose outputs are `after @ layer(x)`, or without `after` the layer's own, in float64."""

    def __init__(self, layer: Interaction, outputs: np.ndarray, after: np.ndarray | None = None) -> None:
        self.left, self.right, out = (np.asarray(part, np.float64) for part in (layer.left, layer.right, layer.out))
        self.out = out[outputs] if after is None else after[outputs].astype(np.float64) @ out
        matrices = ((self.left.T * row) @ self.right for row in self.out)
        self.values = np.stack([eigvalsh((matrix + matrix.T) / 2) for matrix in matrices])
        self.sizes = -np.sort(-np.abs(self.values))

    def errors(self, values: np.ndarray, vectors: np.ndarray) -> tuple[float, float]:
        """The worst error of an eigenvalue and the worst residual, relative to its output's top |eigenvalue|.

        The pairs are those of the first outputs. An eigenvalue must be right in its rank by size, and in its sign.
        """
        worst = np.zeros(2)
        for row, exact, sizes, found, rows in zip(self.out, self.values, self.sizes, values, vectors, strict=False):
            in_rank = np.abs(np.abs(found) - sizes[: len(found)])
            in_value = np.abs(found[:, None] - exact).min(1)
            images = (((rows @ self.left.T) * row) @ self.right + ((rows @ self.right.T) * row) @ self.left) / 2
            residuals = np.linalg.norm(images - found[:, None] * rows, axis=1)
            worst = np.maximum(worst, np.array([max(in_rank.max(), in_value.max()), residuals.max()]) / sizes[0])
        return float(worst[0]), float(worst[1])
