import numpy as np
import pytest

import jaxbil


@pytest.mark.slow
def test_penalties_prune_and_validation_chooses(small, tmp_path):
    settings = {**small, "seeds": 1, "epochs": 40}
    config = jaxbil.CPConfig(
        **settings, variants="lambda,gated", ranks=12, penalty=(0.0, 0.03), full_batch=False, dense=1.0, validation=0.2
    )
    run = jaxbil.run_experiment(config, tmp_path)
    active = run.table.pivot(index="variant", columns="penalty", values="active_factors").drop("dense")
    assert (active[0.03] <= 6).all()
    assert (active[0.0] >= 10).all()
    assert run.table["accuracy"].min() > 0.9
    assert np.count_nonzero(run.model(variant="gated", penalty=0.03).scales()) == active.loc["gated", 0.03]
    assert run.table.loc[run.table["chosen"], "validation_accuracy"].tolist() == [
        run.table["validation_accuracy"][1:].max()
    ]
    assert run.results["steps"] == 3 * 40 * (78 // 16)  # the held-out rows are not trained on


def test_the_published_cp_protocol_takes_one_step_an_epoch(small, tmp_path):
    run = jaxbil.run_experiment(jaxbil.CPConfig(**small).replace(variants="fixed", ranks=4, dense=()), tmp_path)
    assert run.results["steps"] == 8
