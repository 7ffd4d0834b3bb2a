import numpy as np
import pytest

from jaxbil.study.claims import Claim


@pytest.mark.parametrize(
    ("values", "differences", "verdict"),
    [
        ([1.2, 1.8], (), "reproduced"),
        ([1.2, 2.0], (), "mixed"),
        ([0.5, 2.5], (), "not reproduced"),
        ([1.2, 1.8], ("other data",), "not comparable"),
        ([np.nan], (), "not tested"),
    ],
)
def test_verdicts(values, differences, verdict):
    claim = Claim(label="", statement="", measure="", values=values, above=1, below=2, differences=differences)
    assert claim.record()["verdict"] == verdict


@pytest.mark.parametrize(
    ("values", "control_values", "verdict"),
    [
        ([60, 70], [5, 55], "reproduced"),
        ([60, 70], [100], "inconclusive"),
        ([40, 70], [100], "inconclusive"),
        ([30, 40], [100], "not reproduced"),
        ([60, 70], [np.nan], "not comparable"),
        ([60, 70], None, "reproduced"),
    ],
)
def test_a_claim_whose_control_passes_too_is_inconclusive(values, control_values, verdict):
    claim = Claim(label="V2", statement="", measure="", values=values, control_values=control_values, above=50)
    assert claim.record()["verdict"] == verdict
