"""All that differs between CPUs, GPUs and TPUs. No other module asks which of them it runs on.

Costs are in floating-point operations at that device's float32 matmul speed. They only choose between solvers
that give the same result.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

_log = logging.getLogger(__name__)

_CPU_INFO = Path("/proc/cpuinfo")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """How to size the work for one kind of device.

    Attributes:
        name: JAX's name for the platform.
        is_host: whether the devices are the host's own cores and memory. Work is then cut small, to stay in cache,
            and run on several threads.
        has_float64: whether the hardware multiplies in float64.
        has_bfloat16: whether it multiplies in bfloat16. Elsewhere that is no faster than float32.
        training_algorithm: JAX's name for a faster product that is about as exact as float32's, for training alone.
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
    has_bfloat16: bool
    training_algorithm: str | None = None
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
    has_bfloat16=False,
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
    has_bfloat16=True,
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
    platform = jax.default_backend()
    if platform == "cpu":
        return dataclasses.replace(CPU, has_bfloat16=True) if _cpu_has_bfloat16() else CPU
    return TPU if platform == "tpu" else _gpu(getattr(jax.local_devices()[0], "compute_capability", ""))


def grants_bfloat16(mixed_precision: bool) -> bool:
    """Whether the products will be bfloat16. It tells a user who has asked for that in vain."""
    if mixed_precision and not current().has_bfloat16:
        _log.warning(
            "mixed_precision does nothing on this %s, and products stay float32. It needs a TPU, an NVIDIA GPU from "
            "Ampere on, or Linux on a CPU with bfloat16 instructions.",
            jax.local_devices()[0].device_kind.replace("cpu", "CPU"),
        )
    return mixed_precision and current().has_bfloat16


def product_type(in_bfloat16: bool) -> str:
    """As a run records it, under `products`."""
    return "bfloat16" if in_bfloat16 else "float32"


@functools.cache
def _cpu_has_bfloat16() -> bool:
    return _CPU_INFO.exists() and not _BFLOAT16_FLAGS.isdisjoint(_CPU_INFO.read_text().split())


def _gpu(capability: str) -> Backend:
    """`capability` is NVIDIA's, such as "7.5" for a T4. Other makers have names in its place."""
    # Six bfloat16 products pay only where one is over six times as fast as a float32 one: on the A100, H100 and B200.
    if capability in ("8.0", "9.0", "10.0"):
        return dataclasses.replace(GPU, training_algorithm="BF16_BF16_F32_X6")
    major = capability.partition(".")[0]
    return dataclasses.replace(GPU, has_bfloat16=False) if major.isdecimal() and int(major) < 8 else GPU
