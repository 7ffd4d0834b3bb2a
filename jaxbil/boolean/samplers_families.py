"""Random formulas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbil.boolean.formula import Formula
from jaxbil.boolean.formula_cubes import Budget, Literal, always_true
from jaxbil.boolean.parsing import MOST_LITERALS, MOST_VARIABLES
from jaxbil.errors import InputError
from jaxbil.tensor.arrays import as_count

MOST_DRAWN_LITERALS = 2_000_000  # about a gigabyte, and a minute
_MOST_TRIES = 100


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
    n_inputs = as_count("n_inputs", n_inputs, MOST_VARIABLES)
    clauses = as_count("clauses", clauses)
    widths = [as_count("width", entry, n_inputs) for entry in np.atleast_1d(width)]
    most = n_inputs // max(widths) if disjoint else sum(math.comb(n_inputs, size) for size in set(widths))
    if clauses > most:
        raise InputError(f"{n_inputs} inputs make at most {most} such clauses; got {clauses}. Add inputs.")
    literals = clauses * sum(widths) // len(widths)
    # Negating by chance can give a constant, which shows only after the work of drawing it.
    most_literals = MOST_LITERALS if 0 < negated < 1 else MOST_DRAWN_LITERALS
    if literals > most_literals:
        raise InputError(
            f"{clauses:,} such clauses have {literals:,} literals, and such a random formula has at most "
            f"{most_literals:,}. Use fewer or narrower clauses."
        )
    if not 0 <= negated <= min(widths) or (negated > 1 and negated % 1):
        raise InputError(f"negated must be a chance, or a count up to {min(widths)}; got {negated}.")

    rng = np.random.default_rng(seed)
    tries = min(_MOST_TRIES, most_literals // literals)
    budget = Budget("such formulas are constant")
    for _ in range(tries):
        formula = Formula(_draw_clauses(rng, n_inputs, clauses, widths, negated, disjoint), kind)
        if not always_true(list(map(frozenset, formula.clauses)), budget):
            return formula
    raise InputError(f"Every such formula was constant, in {tries} tries. Use fewer or wider clauses.")


def _draw_clauses(
    rng: np.random.Generator, n_inputs: int, count: int, widths: list[int], negated: float, disjoint: bool
) -> list[list[Literal]]:
    """No two of them have the same variables."""
    unused = rng.permutation(n_inputs).tolist()
    chosen: dict[frozenset[int], list[Literal]] = {}
    while len(chosen) < count:
        size = rng.choice(widths)
        variables = [unused.pop() for _ in range(size)] if disjoint else rng.choice(n_inputs, size, replace=False)
        values = rng.random(size) >= negated if negated < 1 else np.arange(size) >= negated
        chosen[frozenset(variables)] = list(zip(variables, values, strict=True))
    return list(chosen.values())
