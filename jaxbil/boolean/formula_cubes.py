"""Exact reasoning about ORs of ANDs. A cube is an AND: a set of literals, each `(variable, wanted value)`."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from jaxbil.errors import InputError

Literal = tuple[int, bool]
Cube = frozenset[Literal]

MOST_STEPS = 2_000_000  # about a second


def flipped(cube: Iterable[Literal]) -> Cube:
    return frozenset((variable, not value) for variable, value in cube)


def given(cubes: Iterable[Cube], facts: Cube) -> list[Cube]:
    """What remains of the cubes once the `facts` hold."""
    denied = flipped(facts)
    return [cube if facts.isdisjoint(cube) else cube - facts for cube in cubes if denied.isdisjoint(cube)]


class Budget:
    """The steps that searches may take between them, since one can take exponential time. A step reads a literal."""

    def __init__(self, question: str) -> None:
        self._question = question
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise InputError(
                f"Telling whether {self._question} takes over {MOST_STEPS:,} steps, which is the limit. "
                "Use fewer clauses, or fewer negations."
            )


def always_true(cubes: Sequence[Cube], budget: Budget | None = None) -> bool:
    """By splitting on variables. A variable of one sign needs no split: only its unwanted value can falsify."""
    if any(all(any(value == wanted for _, value in cube) for cube in cubes) for wanted in (False, True)):
        return False  # at all zeros, or at all ones
    waiting = [list(cubes)]
    while waiting:
        rest = waiting.pop()
        if frozenset() in rest:
            continue
        if not rest:
            return False
        uses = Counter(itertools.chain.from_iterable(rest))
        if budget is not None:
            budget.spend(uses.total())
        if one_sign := [(variable, value) for variable, value in uses if (variable, not value) not in uses]:
            waiting.append(given(rest, flipped(one_sign)))
        else:
            shortest = min(rest, key=len)
            variable, _ = max(shortest, key=uses.__getitem__)
            waiting += [given(rest, frozenset({(variable, value)})) for value in (False, True)]
    return True


def implies(cubes: Iterable[Cube], others: Sequence[Cube], budget: Budget | None = None) -> bool:
    shared = set(others)
    return all(cube in shared or always_true(given(others, cube), budget) for cube in cubes)
