"""The codes for runs of four ones, and a decoder that uses nothing else (appendix E.2)."""

import numpy as np

from jaxbil.boolean.codes import clause_codes
from jaxbil.boolean.formula import Formula, decided
from jaxbil.boolean.net_oracle import Oracle

RUN = 4
_SLACK = 1.9


def consecutive_formula(n_inputs: int) -> Formula:
    return Formula([(start + step, True) for step in range(RUN)] for start in range(n_inputs - RUN + 1))


def decode(net: Oracle, x: np.ndarray) -> np.ndarray:
    """[rows, starts]: where every neuron of a run's code is active enough.

    Enough is, as the paper words it, the run's four weights, minus the bias, minus 1.9 times the largest weight near.
    """
    formula = consecutive_formula(net.n_inputs)
    codes, h = clause_codes(net.w1, net.w2, formula), net.hidden(x)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(net.w1, ((0, 0), (2, 2)), mode="edge"), 2 * RUN, axis=1)
    needed = formula.signs() @ net.w1.T - net.b1 - _SLACK * nearby.max(-1).T
    return np.column_stack(
        [code.any() & (h[:, code] >= least[code]).all(1) for code, least in zip(codes, needed, strict=True)]
    )


def decoder_statistics(net: Oracle, x: np.ndarray) -> dict[str, float]:
    """The paper's Tables 2 and 4, on the test inputs `x`."""
    formula = consecutive_formula(net.n_inputs)
    codes, actual, found = clause_codes(net.w1, net.w2, formula), decided(x, formula.signs()), decode(net, x)
    y, coding = actual.any(1), codes.any(0)
    pushes = net.hidden(formula.signs()) * np.maximum(net.w2, 0)
    return {
        "coding_rows": coding.sum(),
        "coding_share": np.mean((pushes * codes).sum(1) / np.maximum(pushes.sum(1), 1e-30)),
        "coding_negative_bias": np.sum(coding & (net.b1 < 0)) / max(1, coding.sum()),
        "net_false_positives": net(x[~y]).mean(),
        "net_false_negatives": 1 - net(x[y]).mean(),
        "decoder_false_positives": found[~y].any(1).mean(),
        "decoder_false_negatives": 1 - found[y].any(1).mean(),
        "decoder_exact": (found == actual).all(1).mean(),
    }
