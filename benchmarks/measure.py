"""What the benchmarks share: timing in turns, the hardware line, peak memory and targets.

Run alone, it reports the hardware.
"""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import results
import torch

from jaxbil.runtime.resources import cpu_cores

_reduced = "yes" if "--quick" in sys.argv else ""

# Where PyTorch shares the GPU, JAX must not take most of it at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Both libraries multiply in float32. On a GPU, JAX's default is TF32.
torch.set_float32_matmul_precision("highest")
jax.config.update("jax_default_matmul_precision", "highest")


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def torch_device() -> str:
    """PyTorch runs on the same kind of device as JAX, or a ratio would compare hardware."""
    if jax.default_backend() == "cpu":
        return "cpu"
    if not on_gpu() or not torch.cuda.is_available():
        sys.exit(f"JAX runs on {jax.default_backend()} and PyTorch cannot. Set JAX_PLATFORMS=cpu to compare there.")
    return "cuda"


def to_torch(array: jax.Array) -> torch.Tensor:
    """On a GPU the tensor shares the array's memory, so that no baseline pays for a trip through the host."""
    return torch.from_dlpack(array) if on_gpu() else torch.tensor(np.array(array), device=torch_device())


def hardware() -> str:
    name = jax.devices()[0].device_kind
    if name == "cpu":
        info = Path("/proc/cpuinfo")
        models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
        name = f"{models[0].split(': ')[1] if models else platform.machine()}, {cpu_cores()} cores"
    else:
        name = f"{jax.device_count()} x {name}, and {cpu_cores()} cores"
    return f"{name}; Python {platform.python_version()}, jax {jax.__version__}, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(work())
    if on_gpu() and torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    on_time: Callable[[str, float], object] = lambda name, took: None,
) -> dict[str, list[float]]:
    """Seconds per round. Taking turns spreads the machine's slow spells over all contenders."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            if not on_gpu():
                time.sleep(0.3)  # the previous library's threads spin for a while
            times[name].append(seconds(work))
            on_time(name, times[name][-1])
    return times


def peak_bytes(arguments: Sequence[str]) -> tuple[int, str]:
    """The peak resident memory of a fresh Python process, and what it printed."""
    # A child starts with its parent's peak, so a small process in between does the measuring.
    waiter = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", waiter, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    printed, _, peak = done.stdout.strip().rpartition("\n")
    return int(peak) * (1 if sys.platform == "darwin" else 1024), printed


def reduced(how: str) -> None:
    """Say how the rows from here on fall short of the whole benchmark."""
    global _reduced
    _reduced = how
    print(f"Reduced: {how}", flush=True)


def target(label: str, measured: str, goal: str | None, met: bool) -> None:
    verdict = f"{goal}: {'met' if met else 'MISSED'}" if goal else ""
    print(f"{label:<60}{measured:>10}{'   target ' if goal else ''}{verdict}", flush=True)
    results.report(results.row(Path(sys.argv[0]).name, label.strip(), measured, verdict, _reduced))


if __name__ == "__main__":
    print(hardware())
    results.report(f"Hardware: {hardware()}.")
