import pkgutil
import subprocess
import sys

import pytest

import jaxbil
from jaxbil import boolean


def test_no_submodule_would_replace_a_public_function():
    assert {module.name for module in pkgutil.iter_modules(boolean.__path__)}.isdisjoint(boolean.__all__)


def test_a_formula_and_a_config_load_no_net_and_no_analysis():
    code = "from jaxbil import BooleanConfig, Formula; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"flax", "pandas", "scipy"}.isdisjoint(loaded)


def test_a_topics_config_leaves_unset_the_keys_that_follow_the_topic():
    emergence = jaxbil.BooleanConfig.of_topic("emergence")
    assert (emergence.topic, emergence.epochs, emergence.track_emergence) == ("emergence", 20, None)
    assert emergence.resolved().track_emergence
    with pytest.raises(jaxbil.ConfigError, match="'topic' should be"):
        jaxbil.BooleanConfig.of_topic("nonsense")
