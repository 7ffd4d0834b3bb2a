"""A study that grows measures only its new models, and ends with the results of a run that had all from the start."""

import numpy as np
import pandas as pd
import pytest

import jaxbil
from jaxbil.study import measuring

GROKKING = {"modulus": 5, "weight_decay": (0.0,), "epochs": 40, "width": 8, "snapshots": 3}


@pytest.fixture
def computed(monkeypatch):
    """How many records each stage last had to compute."""
    counts, once_each = {}, measuring.once_each

    def counting(stage, kind, names, compute):
        def counted(new):
            counts[stage.path.name] = len(new)
            return compute(new)

        counts.pop(stage.path.name, None)
        return once_each(stage, kind, names, counted)

    monkeypatch.setattr(measuring, "once_each", counting)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configure", "expected"),
    [
        (lambda small: jaxbil.SizeConfig(**{**small, "width": 8}), {"measured": 1}),
        (lambda small: jaxbil.ChallengeConfig(**small, regimes="full", threshold=0.85), {"measured": 1}),
        (lambda small: jaxbil.MaskConfig(**small, target=2, masks=1, noise=0.0), {"measured": 2, "effects": 2 * 6}),
        (
            lambda small: jaxbil.CPConfig(**small, variants="fixed", ranks=4, dense=1.0, full_batch=False),
            {"measured": 2, "fits": 1},
        ),
        # The seed before the new one gets that as its control.
        (lambda small: jaxbil.GrokkingConfig(**GROKKING), {"measured": 1, "over-training": 2}),
    ],
    ids=["sizes", "challenge", "masks", "cp", "grokking"],
)
def test_a_further_seed_is_measured_alone(configure, expected, small, computed, tmp_path):
    config = configure(small).replace(seeds=(1, 2, 3))
    jaxbil.run_experiment(config.replace(seeds=(1, 2)), tmp_path / "run")
    grown = jaxbil.run_experiment(config, tmp_path / "run")
    assert computed == expected

    fresh = jaxbil.run_experiment(config, tmp_path / "fresh")
    pd.testing.assert_frame_equal(grown.table, fresh.table, atol=1e-3)
    for name, table in fresh.tables.items():
        pd.testing.assert_frame_equal(grown.tables[name], table, atol=1e-3)


@pytest.mark.slow
def test_masks_are_tried_only_at_a_further_strength_and_kept_apart_by_regime(small, computed, tmp_path):
    config = jaxbil.MaskConfig(**small, target=2, masks=3, noise=0.0, strengths=(0.0, 0.1))
    data = np.random.default_rng(0).random((60, 10, 10)), np.arange(60) % 3
    jaxbil.run_experiment(config, tmp_path / "run", data=data)
    config = config.replace(strengths=(0.0, 5.0, 0.1))
    run = jaxbil.run_experiment(config, tmp_path / "run", data=data)
    assert computed == {"effects": len(run.table)}
    fresh = jaxbil.run_experiment(config, tmp_path / "fresh", data=data)
    pd.testing.assert_frame_equal(run.tables["effects"], fresh.tables["effects"])
    assert sorted(set(run.tables["effects"]["strength"])) == [0, 0.1, 5]
    whole, _, on_the_edge, _ = run.analysis["pictures"]
    assert np.count_nonzero(on_the_edge) < np.count_nonzero(whole)
