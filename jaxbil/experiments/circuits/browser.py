"""The data behind the feature browser; report/templates/browser.js draws it."""

import math
from collections import Counter
from typing import Any

import numpy as np

from jaxbil.analysis.circuits.examples import BEFORE
from jaxbil.report.parts import Browser
from jaxbil.runs import Runs

_COLUMNS = {
    "feature": "Feature",
    "count": "Tokens",
    "lambda_1": "λ1",
    "lambda_2": "λ2",
    "strength": "Strength",
    "and_score": "AND",
    "product_score": "Product",
    "r_rank_1": "r, rank 1",
    "r_rank_2": "r, rank 2",
}
_EIGENVALUES = 16
_BRIEF = 2  # contexts of a feature outside the leading circuits, which keeps the page small


def favourite_words(runs: Runs, side: str) -> list[str]:
    """For each feature, the tokens at the peaks of its contexts, commonest first."""
    words = [word.strip() or repr(word) for word in runs.analysis["words"].tolist()]
    peaks = runs.analysis[f"contexts_{side}_tokens"][..., BEFORE].tolist()
    return [" ".join(word for word, _ in Counter(words[t] for t in row if t).most_common()) for row in peaks]


def browser(runs: Runs) -> Browser:
    tables = runs.tables
    full = {"out": set(tables["leading"]["feature"]), "in": set(tables["inputs"]["input"])}

    def rows(name: str, feature: int, *columns: str) -> list[Any]:
        return _rounded(tables[name].loc[tables[name]["feature"] == feature, list(columns)].to_numpy(float).tolist())

    sides = [side for side in full if f"contexts_{side}_tokens" in runs.analysis]
    return Browser(
        {
            "columns": list(_COLUMNS.values()),
            "rows": _rounded(tables["features"][list(_COLUMNS)].to_numpy(float).tolist()),
            "values": _rounded(runs.analysis["values"][:, :_EIGENVALUES].tolist()),
            "words": runs.analysis["words"].tolist(),
            "peaks": {side: favourite_words(runs, side) for side in sides},
            "contexts": {side: _contexts(runs, side, full[side]) for side in sides},
            "circuits": {
                int(feature): {
                    "inputs": rows("inputs", feature, "input", "cluster"),
                    "matrix": [value for [value] in rows("interactions", feature, "value")],
                    "related": rows("related", feature, "other", "cosine"),
                }
                for feature in sorted(full["out"])
            },
        }
    )


def _contexts(runs: Runs, side: str, full: set[int]) -> list[Any]:
    """For each feature and context: its peak value, its tokens, and their activations as digits, 9 at the top."""
    tokens, values = (runs.analysis[f"contexts_{side}_{part}"] for part in ("tokens", "values"))
    levels = np.ceil(9 * values / np.maximum(values.max((1, 2), keepdims=True), 1e-30)).clip(0, 9).astype(int)
    return [
        [
            [_rounded(float(peak)), tokens[feature, place].tolist(), "".join(map(str, levels[feature, place].tolist()))]
            for place, peak in enumerate(peaks if feature in full else peaks[:_BRIEF])
            if peak > 0
        ]
        for feature, peaks in enumerate(values[..., BEFORE])
    ]


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if not math.isfinite(value):
        return None
    return int(value) if value.is_integer() else float(f"{value:.4g}")
