"""All that differs between CPUs, GPUs and TPUs. No other module asks which of them it runs on.

Costs are in floating-point operations at that device's float32 matmul speed. They only choose between solvers
that give the same result.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """How to size the work for one kind of device.

    Attributes:
        name: JAX's name for the platform.
        is_host: whether the devices are the host's own cores and memory. Work is then cut small, to stay in cache,
            and run on several threads.
        has_float64: whether the hardware multiplies in float64.
        batch_tokens: tokens in a language model's batch, for each device.
        gathered_numbers: how many numbers one call may gather when it scores active features.
        matmul_columns: how many vectors a matrix must meet at once for full matmul speed.
        eigh_entries: how many matrix entries to give `eigh` at once.
        eigh_cost: of all eigenpairs of one matrix of that width, in a batch of such.
        lanczos_compile_cost: how much longer Lanczos takes to compile than the dense solver.
    """

    name: str
    is_host: bool
    has_float64: bool
    batch_tokens: int
    gathered_numbers: int
    matmul_columns: int
    eigh_entries: int
    eigh_cost: Callable[[int], float]
    lanczos_compile_cost: float

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors as columns, of symmetric matrices given by their lower triangles."""

        def solve(lower: Array) -> tuple[Array, Array]:
            return tuple(jnp.linalg.eigh(lower, UPLO="L", symmetrize_input=False))

        # A batched LAPACK call waits for XLA's thread pool from inside it, so several at once can deadlock.
        return jax.lax.map(solve, matrices) if self.is_host else solve(matrices)


CPU = Backend(
    name="cpu",
    is_host=True,
    has_float64=True,
    batch_tokens=1024,
    gathered_numbers=2**20,
    matmul_columns=256,
    eigh_entries=2**20,
    eigh_cost=lambda width: 8 * width**3 + 5000 * width**2,  # fitted to LAPACK's times
    lanczos_compile_cost=6e11,
)

# The costs rest on one H100 measurement: 2 ms for a batched `eigh` of width 1,024, and seconds to compile.
GPU = Backend(
    name="gpu",
    is_host=False,
    has_float64=True,
    batch_tokens=8192,
    gathered_numbers=2**27,
    matmul_columns=2048,
    eigh_entries=2**28,
    eigh_cost=lambda width: 100 * width**3,
    lanczos_compile_cost=2e14,
)

# The costs are estimates. Above width 256, JAX solves a TPU's matrices one at a time, by a method that is itself
# slow to compile.
TPU = dataclasses.replace(
    GPU,
    name="tpu",
    has_float64=False,
    eigh_entries=2**26,
    eigh_cost=lambda width: (100 if width <= 256 else 1000) * width**3,
    lanczos_compile_cost=0,
)


def current() -> Backend:
    """That of JAX's default devices. A platform that is not listed here is treated as a GPU."""
    return {"cpu": CPU, "tpu": TPU}.get(jax.default_backend(), GPU)
