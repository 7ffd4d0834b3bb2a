import jax
import numpy as np
import pytest

import jaxbil
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.challenge import challenge_labels, make_task


@pytest.mark.slow
def test_the_challenge_task(small, tmp_path):
    assert challenge_labels(
        np.array([[1, 0, 0], [0, 1, 1], [1, 1, 0], [0, 0, 0]]), np.array([1, 0, 0]), 0.75
    ).tolist() == [1, 1, 0, 0]
    run = jaxbil.run_experiment(jaxbil.ChallengeConfig(**small, regimes="none,full", threshold=0.85), tmp_path)
    assert run.table["decomposition_error"].max() < 1e-5
    assert run.table.query("regime == 'none'").eval("accuracy > majority").all()
    assert run.model(regime="none", seed=1).interaction().linear is not None
    with pytest.raises(jaxbil.ConfigError, match="no class of"):
        jaxbil.run_experiment(jaxbil.ChallengeConfig(**small, target="cat"), tmp_path / "other")


@pytest.mark.parametrize("clamp", [True, False])
def test_the_challenge_clamps_its_noise_only_if_asked_to(clamp):
    train = Split(np.zeros((4, 9), np.float32), np.arange(4) % 2)
    task = make_task(jaxbil.ChallengeConfig(clamp=clamp, width=4, batch_size=4), train)
    weights = task.init(jax.random.key(0), {})
    darkening = -np.ones_like(train.x)
    clean, darkened = (task.loss(weights, (*train, darkening), {"noise": noise}) for noise in (0.0, 1.0))
    assert (clean == darkened) == clamp
