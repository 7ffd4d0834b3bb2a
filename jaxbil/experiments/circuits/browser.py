"""The data behind the feature browser; report/templates/browser.js draws it."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from jaxbil.analysis.circuits.circuit import Circuit
from jaxbil.analysis.circuits.examples import BEFORE
from jaxbil.analysis.circuits.ranks import R_FIT, R_LINEAR, r_column
from jaxbil.experiments.circuits.record import CircuitAnalysis, TopContexts
from jaxbil.report.parts import Browser

_COLUMNS = {
    "feature": "Feature",
    "count": "Tokens",
    "lambda_1": "λ1",
    "lambda_2": "λ2",
    "strength": "Strength",
    "and_score": "AND",
    "product_score": "Product",
    r_column(1): "r, rank 1",
    r_column(2): "r, rank 2",
    R_LINEAR: "r, linear",
    R_FIT: "r, fit",
}
_EIGENVALUES = 16
_BRIEF = 2  # contexts of a feature outside the leading circuits, which keeps the page small


def favourite_words(contexts: TopContexts, words: np.ndarray) -> list[str]:
    """For each feature, the tokens at the peaks of its contexts, commonest first."""
    visible = [word.strip() or repr(word) for word in words.tolist()]
    favourites = []
    for peaks in contexts.tokens[..., BEFORE].tolist():
        counts = Counter(visible[token] for token in peaks if token)
        favourites.append(" ".join(word for word, _ in counts.most_common()))
    return favourites


def browser(analysis: CircuitAnalysis) -> Browser:
    in_a_circuit = {"out": set(analysis.leading["feature"]), "in": set(analysis.inputs["input"])}
    sides = {"out": analysis.contexts_out}
    if analysis.contexts_in is not None:
        sides["in"] = analysis.contexts_in
    columns = {column: title for column, title in _COLUMNS.items() if column in analysis.features}
    return Browser(
        {
            "columns": list(columns.values()),
            "rows": _rows(analysis.features, *columns),
            "values": _rounded(analysis.values[:, :_EIGENVALUES].tolist()),
            "words": analysis.words.tolist(),
            "peaks": {side: favourite_words(contexts, analysis.words) for side, contexts in sides.items()},
            "contexts": {side: _contexts(contexts, in_a_circuit[side]) for side, contexts in sides.items()},
            "circuits": {int(feature): _circuit(analysis.circuit(feature)) for feature in sorted(in_a_circuit["out"])},
        }
    )


def _circuit(circuit: Circuit) -> dict[str, Any]:
    return {
        "inputs": _rows(circuit.inputs, "input", "cluster"),
        "matrix": _rounded(circuit.matrix.ravel().tolist()),
        "related": _rows(circuit.related, "other", "cosine"),
    }


def _contexts(contexts: TopContexts, in_a_circuit: set[int]) -> list[Any]:
    """For each feature and context: its peak value, its tokens, and their activations as digits, 9 at the top."""
    highest = np.maximum(contexts.values.max((1, 2), keepdims=True), 1e-30)
    levels = np.ceil(9 * contexts.values / highest).clip(0, 9).astype(int)
    by_feature = []
    for feature, peaks in enumerate(contexts.values[..., BEFORE]):
        shown = peaks if feature in in_a_circuit else peaks[:_BRIEF]
        entries = []
        for place in np.flatnonzero(shown > 0):
            digits = "".join(map(str, levels[feature, place].tolist()))
            entries.append([_rounded(float(peaks[place])), contexts.tokens[feature, place].tolist(), digits])
        by_feature.append(entries)
    return by_feature


def _rows(table: pd.DataFrame, *columns: str) -> list[Any]:
    return _rounded(table[list(columns)].to_numpy(float).tolist())


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.4g}")
