"""What the benchmarks share: timing in turns, the hardware line, peak memory and targets."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import torch

from jaxbil.resources import cpu_cores


def torch_device() -> str:
    """PyTorch runs on the same kind of device as JAX, or a ratio would compare hardware."""
    if jax.default_backend() == "cpu":
        return "cpu"
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit(f"JAX runs on {jax.default_backend()} and PyTorch cannot. Set JAX_PLATFORMS=cpu to compare there.")
    return "cuda"


def hardware() -> str:
    name = jax.devices()[0].device_kind
    if name == "cpu":
        info = Path("/proc/cpuinfo")
        models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
        name = f"{models[0].split(': ')[1] if models else platform.machine()}, {cpu_cores()} cores"
    return f"{name}; jax {jax.__version__}, torch {torch.__version__}"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(work())
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per round. Taking turns spreads the machine's slow spells over all contenders."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            time.sleep(0.3)  # the previous library's threads spin for a while
            times[name].append(seconds(work))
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


def target(label: str, measured: str, goal: str | None, met: bool) -> None:
    verdict = f"   target {goal}: {'met' if met else 'MISSED'}" if goal else ""
    print(f"{label:<46}{measured:>10}{verdict}")
