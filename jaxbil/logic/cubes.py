"""Exact reasoning about ORs of ANDs. A cube is an AND: a set of literals, each `(variable, wanted value)`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from jaxbil.errors import InputError

Literal = tuple[int, bool]
Cube = frozenset[Literal]


def flipped(cube: Iterable[Literal]) -> Cube:
    return frozenset((variable, not value) for variable, value in cube)


def given(cubes: Iterable[Cube], facts: Cube) -> list[Cube]:
    """What remains of the cubes once the `facts` hold."""
    denied = flipped(facts)
    return [cube - facts for cube in cubes if denied.isdisjoint(cube)]


def always_true(cubes: Sequence[Cube], most_steps: float = math.inf) -> bool:
    """By splitting on variables. A variable of one sign needs no split: only its unwanted value can falsify.

    That can take exponential time, so it gives up once it has looked at `most_steps` literals.
    """
    waiting = [list(cubes)]
    steps = 0
    while waiting:
        rest = waiting.pop()
        if frozenset() in rest:
            continue
        if not rest:
            return False
        uses = Counter(literal for cube in rest for literal in cube)
        steps += uses.total()
        if steps > most_steps:
            raise InputError(
                f"Telling whether these {len(cubes):,} clauses make a constant takes over {most_steps:,} steps, "
                "which is the limit. Use fewer clauses, or fewer negations."
            )
        if one_sign := [(variable, value) for variable, value in uses if (variable, not value) not in uses]:
            waiting.append(given(rest, flipped(one_sign)))
        else:
            shortest = min(rest, key=len)
            variable, _ = max(shortest, key=uses.__getitem__)
            waiting += [given(rest, frozenset({(variable, value)})) for value in (False, True)]
    return True


def implies(cubes: Iterable[Cube], others: Sequence[Cube]) -> bool:
    return all(always_true(given(others, cube)) for cube in cubes)
