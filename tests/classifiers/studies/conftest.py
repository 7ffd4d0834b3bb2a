import pytest


@pytest.fixture
def short_training():
    return {"seeds": (1, 2), "epochs": 8, "batch_size": 16, "learning_rate": 0.02, "width": 8}


@pytest.fixture
def small(short_training, tiny_config):
    """On small images whose bright row tells the class."""
    return {**short_training, "dataset": tiny_config.dataset}
