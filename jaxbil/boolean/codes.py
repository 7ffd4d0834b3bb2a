"""How one hidden layer computes a formula: its feature channel codes, and the sign patterns behind them.

`w1` is [..., hidden, inputs], over the variables themselves, and `w2` is one output's weights, [..., hidden].
Leading axes are a batch of nets, and the results have them too.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.boolean.formula import Formula, as_formula, decided
from jaxbil.boolean.net import BooleanNet, Oracle
from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory

_RUN = 4  # ones in a row, in a `consecutive_formula`
_SLACK = 1.9


def witnesses(w2: Any) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the positive and the negative witnesses: neurons that argue for true, and for false."""
    w2 = _finite("w2", w2)
    return w2 > 0, w2 < 0


def clause_codes(w1: Any, w2: Any, formula: Formula | str) -> np.ndarray:
    """[..., clauses, hidden]: the positive witnesses whose signs all match a clause's literals.

    For a CNF they are the negative witnesses that match its negated literals, by De Morgan's law.

    >>> clause_codes([[1, 1], [1, -1], [1, 1]], [1, 1, -1], "x0 & x1").tolist()
    [[True, False, False]]
    """
    (w1, w2), formula = _layers(w1, w2), as_formula(formula)
    signs = formula.signs(w1.shape[-1])
    matching = signs @ np.sign(w1).swapaxes(-1, -2) == np.abs(signs).sum(1, keepdims=True)
    return matching & witnesses(w2)[formula.kind == "cnf"][..., None, :]


def code_statistics(codes: Any) -> dict[str, np.ndarray]:
    """The mean `code_size` and pairwise `code_overlap` among clauses that have a code, and how many are `uncoded`."""
    codes = np.asarray(codes, bool)
    coded, sharing = codes.any(-1).sum(-1), codes.sum(-2)
    return {
        "code_size": _ratio(sharing.sum(-1), coded),
        "code_overlap": _ratio((sharing * (sharing - 1)).sum(-1), coded * (coded - 1)),
        "uncoded": codes.shape[-2] - coded,
    }


def sign_patterns(w1: Any, w2: Any, formula: Formula | str, side: str = "positive") -> dict[str, np.ndarray]:
    """Per clause, the mean number of that `side`'s witnesses with each pattern on its variables: "4P", "3P1N", ...

    "aligned" counts those whose signs match the literals; for a clause with one negation that is the paper's 3P1Nc.
    Each also comes as "... by chance", for independent signs that are as often positive on the formula's variables.
    """
    (w1, w2), signs = _layers(w1, w2), as_formula(formula).signs(np.shape(w1)[-1])
    widths = set(np.abs(signs).sum(1).astype(int).tolist())
    if len(widths) != 1 or side not in ("positive", "negative"):
        raise InputError(
            f'Patterns need clauses of one width, and "positive" or "negative"; got {sorted(widths)} and {side!r}.'
        )
    width, rows = widths.pop(), witnesses(w2)[side == "negative"]
    count = rows.sum(-1)
    share = _ratio(((w1[..., signs.any(0)] > 0).mean(-1) * rows).sum(-1), np.maximum(count, 1))
    positives, wanted, patterns = (w1 > 0) @ np.abs(signs).T, (signs > 0).sum(1), {}
    for plus in range(width, -1, -1):
        name = f"{plus}P" * (plus > 0) + f"{width - plus}N" * (plus < width)
        patterns[name] = ((positives == plus).mean(-1) * rows).sum(-1)
        patterns[f"{name} by chance"] = count * math.comb(width, plus) * share**plus * (1 - share) ** (width - plus)
    patterns["aligned"] = ((np.sign(w1) @ signs.T == width).mean(-1) * rows).sum(-1)
    patterns["aligned by chance"] = count * np.mean(
        share[..., None] ** wanted * (1 - share[..., None]) ** (width - wanted), -1
    )
    return patterns


def sign_statistics(w1: Any, b1: Any, w2: Any, formula: Formula | str) -> dict[str, np.ndarray]:
    """The shares in the paper's Figures 15 and 16, and the biases of its Table 1. NaN where there is no such row."""
    (w1, w2), b1 = _layers(w1, w2), _finite("b1", b1)
    if b1.shape != w2.shape:
        raise InputError(f"b1 must have shape {list(w2.shape)}; got {list(b1.shape)}.")
    used, (positive, negative) = as_formula(formula).signs(w1.shape[-1]).any(0), witnesses(w2)
    statistics = {
        "positive_rows": positive.mean(-1),
        "negative_bias": _ratio((positive & (b1 < 0)).sum(-1), positive.sum(-1)),
        "mean_bias": _ratio((positive * b1).sum(-1), positive.sum(-1)),
        "largest_bias": np.abs(positive * b1).max(-1),
        "positive_weights": (w1 > 0).mean((-1, -2)),
    }
    for side, rows in (("positive", positive), ("negative", negative)):
        for kind, columns in (("used", used), ("unused", ~used)):
            cells = rows[..., None] & columns
            statistics[f"{side}_rows_{kind}"] = _ratio((cells & (w1 > 0)).sum((-1, -2)), cells.sum((-1, -2)))
    return statistics


def packing_bound(hidden: Any, inputs: Any, clauses: Any, width: int = 4, positive_rows: Any = 0.5) -> np.ndarray:
    """Coding rows per clause that fit, if half of a row is positive and clauses share no weights (appendix D.1).

    >>> float(packing_bound(32, 32, 32))
    2.0
    """
    return np.asarray(hidden) * positive_rows * np.asarray(inputs) / (2 * width * np.asarray(clauses))


def column_correlations(w1: Any) -> np.ndarray:
    """[..., inputs, inputs]: Pearson's r between columns, and 0 for a constant one."""
    centred = _finite("w1", w1) - np.mean(w1, -2, keepdims=True)
    inputs = centred.shape[-1]
    needed = 24 * math.prod(centred.shape[:-2]) * inputs**2
    require_memory(needed, f"Correlating {inputs:,} columns", "Pass fewer columns, or fewer nets.")
    units = centred / np.maximum(np.linalg.norm(centred, axis=-2, keepdims=True), 1e-300)
    return units.swapaxes(-1, -2) @ units


def correlated_pairs(w1: Any) -> np.ndarray:
    """[..., inputs]: each variable's partner, the other column whose absolute values correlate most with its own."""
    correlations = column_correlations(np.abs(_finite("w1", w1)))
    return (correlations - 3 * np.eye(correlations.shape[-1])).argmax(-1)


def execution_trace(model: BooleanNet, x: Any, output: int | None = None) -> pd.DataFrame:
    """A row per neuron for one input. The contributions, with any output bias, add up to the logit."""
    net, x = Oracle(model, output), np.asarray(x)
    net.require_shallow()
    if x.shape != (net.n_inputs,):
        raise InputError(f"x must be one input of {net.n_inputs} values; got {list(x.shape)}.")
    steps = {"dot": net.w1 @ x, "bias": net.b1, "before_relu": net.w1 @ x + net.b1, "after_relu": net.hidden(x)}
    return pd.DataFrame({**steps, "w2": net.w2, "contribution": net.hidden(x) * net.w2}).rename_axis("neuron")


def consecutive_formula(n_inputs: int) -> Formula:
    """True where the input has a run of four ones."""
    return Formula([(start + step, True) for step in range(_RUN)] for start in range(n_inputs - _RUN + 1))


def decode(net: Oracle, x: np.ndarray) -> np.ndarray:
    """[rows, starts]: where every neuron of a run's code is active enough. It uses nothing else (appendix E.2).

    Enough is, as the paper words it, the run's four weights, minus the bias, minus 1.9 times the largest weight near.
    """
    formula = consecutive_formula(net.n_inputs)
    codes, h = clause_codes(net.w1, net.w2, formula), net.hidden(x)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(net.w1, ((0, 0), (2, 2)), mode="edge"), 2 * _RUN, axis=1)
    needed = formula.signs() @ net.w1.T - net.b1 - _SLACK * nearby.max(-1).T
    return np.column_stack(
        [code.any() & (h[:, code] >= least[code]).all(1) for code, least in zip(codes, needed, strict=True)]
    )


def decoder_statistics(net: Oracle, x: np.ndarray) -> dict[str, float]:
    """The paper's Tables 2 and 4, for a net that learnt the `consecutive_formula`, on the test inputs `x`."""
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


def _finite(name: str, array: Any) -> np.ndarray:
    try:
        values = np.asarray(array, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers; got {type(array).__name__}: {error}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinity. Did the net diverge in training?")
    return values


def _layers(w1: Any, w2: Any) -> tuple[np.ndarray, np.ndarray]:
    """Also takes `w2` as PyTorch holds one output, [..., 1, hidden]."""
    w1, w2 = _finite("w1", w1), _finite("w2", w2)
    w2 = w2[..., 0, :] if w2.ndim == w1.ndim > 1 and w2.shape[-2] == 1 else w2
    if w1.ndim < 2 or w2.shape != w1.shape[:-1]:
        raise InputError(
            f"w1 must be [..., hidden, inputs] and w2 [..., hidden]; got {list(w1.shape)} and {list(w2.shape)}."
        )
    return w1, w2


def _ratio(above: Any, below: Any) -> np.ndarray:
    return np.asarray(above / np.where(below > 0, below, np.nan))
