"""For tests that start processes."""

import os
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
