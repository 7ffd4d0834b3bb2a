import numpy as np
import pytest

import jaxbil


def claims(run):
    return [claim["mean"] for claim in run.results["claims"]]


@pytest.mark.draws
@pytest.mark.slow
def test_noise_on_colour_arrays(short_training, tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = (rng.random((120, 4, 4, 3)) + np.eye(3)[y][:, None, None]) / 2
    run = jaxbil.run_experiment(jaxbil.NoiseConfig(**short_training, noise=(2.0, 0.0)), tmp_path, data=(x, y))
    ranks = run.table.pivot(index="seed", columns="noise", values="effective_rank_embed")
    assert claims(run)[0] == pytest.approx((ranks[2.0] / ranks[0.0]).mean())
    assert run.table.query("noise == 0")["accuracy"].min() == 1
    assert run.table.groupby("noise")["train_loss"].mean().diff().iloc[1] > 0.1
    assert "a fifth of each class was held out" in (tmp_path / "report.html").read_text()
    assert {claim["verdict"] for claim in run.results["claims"]} == {"not comparable"}
