import os

import jax
import pytest
from compiled.harness import FIGURES, Target

from jaxbil.runtime import backends

os.environ.pop("XLA_FLAGS", None)  # the figures are those of the compiler as users have it
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_compilation_cache", False)


@pytest.fixture(params=["tpu", "cuda"])
def target(request, monkeypatch):
    """The platform to check for, which jaxbil takes for its own during the test."""
    backend = {"tpu": backends.TPU, "cuda": backends.GPU}[request.param]
    monkeypatch.setattr(backends, "current", lambda: backend)
    jax.clear_caches()  # a trace made for another backend must not be reused
    return Target(request.param)


def pytest_terminal_summary(terminalreporter):
    if FIGURES:
        terminalreporter.section(f"memory, by the CPU compiler of jax {jax.__version__}")
        terminalreporter.line("| Program | Chips | GB a chip | Budget, GB |\n|---|---|---|---|")
        for name, chips, needed, budget in FIGURES:
            terminalreporter.line(f"| {name} | {chips} | {needed / 1e9:.3f} | {budget / 1e9:.3f} |")
