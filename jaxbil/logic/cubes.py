"""Exact reasoning about ORs of ANDs. A cube is an AND: a set of literals, each `(variable, wanted value)`."""

from collections import Counter
from collections.abc import Iterable, Sequence

Literal = tuple[int, bool]
Cube = frozenset[Literal]


def flipped(cube: Iterable[Literal]) -> Cube:
    return frozenset((variable, not value) for variable, value in cube)


def given(cubes: Iterable[Cube], facts: Cube) -> list[Cube]:
    """What remains of the cubes once the `facts` hold."""
    denied = flipped(facts)
    return [cube - facts for cube in cubes if denied.isdisjoint(cube)]


def always_true(cubes: Sequence[Cube]) -> bool:
    """By splitting on variables. A variable of one sign needs no split: only its unwanted value can falsify."""
    waiting = [list(cubes)]
    while waiting:
        rest = waiting.pop()
        if frozenset() in rest:
            continue
        if not rest:
            return False
        uses = Counter(literal for cube in rest for literal in cube)
        if one_sign := [(variable, value) for variable, value in uses if (variable, not value) not in uses]:
            waiting.append(given(rest, flipped(one_sign)))
        else:
            shortest = min(rest, key=len)
            variable, _ = max(shortest, key=uses.__getitem__)
            waiting += [given(rest, frozenset({(variable, value)})) for value in (False, True)]
    return True


def implies(cubes: Iterable[Cube], others: Sequence[Cube]) -> bool:
    return all(always_true(given(others, cube)) for cube in cubes)
