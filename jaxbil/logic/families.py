"""Random formulas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbil.errors import InputError
from jaxbil.logic.formula import Formula
from jaxbil.tensor.arrays import as_count

_TRIES = 100


def random_formula(
    n_inputs: int,
    clauses: int,
    width: int | Sequence[int] = 4,
    *,
    negated: float = 0,
    kind: str = "dnf",
    disjoint: bool = False,
    seed: Any = 0,
) -> Formula:
    """Different clauses, each of a `width` drawn from those given.

    Args:
        negated: below 1, each literal's chance of being negated; from 1 up, how many are in each clause.
        disjoint: no variable is used twice.

    >>> random_formula(4, 2, 2, disjoint=True).n_inputs
    4
    """
    widths = [as_count("width", w, as_count("n_inputs", n_inputs)) for w in np.atleast_1d(width)]
    most = n_inputs // max(widths) if disjoint else sum(math.comb(n_inputs, w) for w in set(widths))
    if as_count("clauses", clauses) > most:
        raise InputError(f"{n_inputs} inputs make at most {most} such clauses; got {clauses}. Add inputs.")
    if not 0 <= negated <= min(widths):
        raise InputError(f"negated must be a chance, or a count up to {min(widths)}; got {negated}.")
    rng = np.random.default_rng(seed)
    for _ in range(_TRIES):
        unused = rng.permutation(n_inputs).tolist()
        chosen: dict[frozenset[int], list[Any]] = {}
        while len(chosen) < clauses:
            size = rng.choice(widths)
            variables = [unused.pop() for _ in range(size)] if disjoint else rng.choice(n_inputs, size, replace=False)
            values = rng.random(size) >= negated if negated < 1 else np.arange(size) >= negated
            chosen[frozenset(variables)] = list(zip(variables, values, strict=True))
        if (formula := Formula(chosen.values(), kind)) != Formula([[]], kind):
            return formula
    raise InputError(f"{_TRIES} such formulas in a row were constant. Use fewer or wider clauses.")
