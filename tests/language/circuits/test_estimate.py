"""What a circuits run says of its time before the work."""

import logging

import pytest
from planted import WIDTH, saved_config

import jaxbil
from jaxbil.language.circuits import estimate, study
from jaxbil.runtime import backends
from jaxbil.tensor import decomposition

SPEED = 1e13  # at which the rest of so small a run takes no time


@pytest.fixture
def announced(tmp_path, monkeypatch, caplog):
    """The messages of a run on a GPU, where each rank takes a minute and exploring takes the host three hours."""
    config = saved_config(tmp_path)
    features = len(jaxbil.load_sae(config.sae_out).weights()["decoder"])
    exploring = features * backends.CPU.eigh_cost(WIDTH)
    monkeypatch.setattr(backends, "current", lambda: backends.GPU)
    monkeypatch.setattr(estimate.jax, "local_device_count", lambda: 1)
    monkeypatch.setattr(estimate, "_EFFICIENCY", 1)
    monkeypatch.setattr(estimate, "_speed", lambda: SPEED)
    monkeypatch.setattr(estimate, "_host_speed", lambda: exploring / (3 * 3600))
    monkeypatch.setattr(decomposition, "cost", lambda outputs, hidden, width, k, budget: 60 * k * SPEED)

    def stop(*_):
        raise KeyboardInterrupt

    def run(**settings):
        monkeypatch.setattr(study, "trained_site", stop)
        with caplog.at_level(logging.INFO, estimate.__name__), pytest.raises(KeyboardInterrupt):
            jaxbil.run_experiment(config.replace(**settings), tmp_path / "run")
        return [record.message for record in caplog.records if record.name == estimate.__name__]

    return run


def test_it_names_the_options_that_save_time(announced):
    assert announced(ranks=7) == [
        "This should take about 3 hours. That is a rough estimate. A run with --ranks 2 would save about 5 minutes. "
        "A run with --no-explore would save about 3 hours."
    ]


def test_it_names_none_that_is_already_taken(announced):
    assert announced(ranks=2, explore=False) == ["This should take about 2 minutes. That is a rough estimate."]
