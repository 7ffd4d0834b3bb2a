"""For tests that start processes."""

import os
import subprocess
import sys
from pathlib import Path

from numpy.testing import assert_allclose


def environment(devices):
    # A client takes a proxy's address even for loopback.
    direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    return {
        **direct,
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    }


def assert_same_weights(first, second, **where):
    for name, weight in first.model(**where).weights().items():
        assert_allclose(second.model(**where).weights()[name], weight, atol=1e-4)


def call_on_devices(devices, function, folder):
    """Runs a function of a test file in a fresh process, in `folder`."""
    program = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}]()"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment(devices), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
