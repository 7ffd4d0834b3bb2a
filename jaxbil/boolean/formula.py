"""A Boolean formula in disjunctive or conjunctive normal form, and exact reasoning about it.

That reasoning is on cubes. A cube is an AND of literals, and a list of cubes stands for their OR.
"""

import itertools
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxbil.boolean.parsing import MOST_VARIABLES, Literal, parse_clauses
from jaxbil.errors import InputError
from jaxbil.runtime.resources import require_memory

Cube = frozenset[Literal]

MOST_STEPS = 2_000_000  # about a second


class Formula:
    """`clauses` are ANDs joined by OR if `kind` is "dnf", and ORs joined by AND if it is "cnf".

    A clause is a tuple of `(variable, value)`, where a value of False negates. `==` is logical equivalence.

    >>> formula = Formula.parse("(x0 & x3) | (x1 AND not x_2)")
    >>> formula([[1, 0, 0, 1], [0, 1, 1, 0]]).tolist()
    [True, False]
    >>> ~formula == Formula.parse("(~x0 | ~x3) & (~x1 | x2)")
    True
    """

    def __init__(self, clauses: Iterable[Iterable[Literal]], kind: str = "dnf") -> None:
        if kind not in ("dnf", "cnf"):
            raise InputError(f'kind must be "dnf" or "cnf"; got {kind!r}.')
        try:
            sets = [frozenset((variable, bool(value)) for variable, value in clause) for clause in clauses]
        except (TypeError, ValueError) as error:
            raise InputError("Clauses are lists of (variable, value). For text, call Formula.parse.") from error
        for variable, _ in frozenset().union(*sets):
            if not isinstance(variable, numbers.Integral) or not 0 <= variable < MOST_VARIABLES:
                raise InputError(f"Variables are numbered from 0 to {MOST_VARIABLES - 1}; got {variable!r}.")
        # A clause with both x and ~x decides nothing, in either form.
        useful = dict.fromkeys(clause for clause in sets if clause.isdisjoint(_flipped(clause)))
        self.kind = kind
        self.clauses = tuple(tuple(sorted((int(variable), value) for variable, value in clause)) for clause in useful)

    @staticmethod
    def parse(text: str) -> "Formula":
        """Reads `&`, `|`, `~`, `!`, and/or/not in any case, the logical signs, `x3` or `x_3`, and true or false.

        A comment runs from "# " to the end of its line.
        """
        return Formula(*parse_clauses(text))

    @property
    def n_inputs(self) -> int:
        """One more than the highest variable."""
        return 1 + max((variable for clause in self.clauses for variable, _ in clause), default=-1)

    def constant(self) -> bool | None:
        """The formula's value if it is the same for every input, and otherwise None."""
        if not self.clauses:
            return self.kind == "cnf"
        if always_true(self._cubes(), Budget(f"these {len(self.clauses):,} clauses make a constant")):
            return self.kind == "dnf"
        return None

    def signs(self, n_inputs: int | None = None) -> np.ndarray:
        """[clauses, inputs]: the input that decides each clause, with +1 for 1, -1 for 0, and 0 for either.

        Deciding a clause makes a DNF true and a CNF false.
        """
        n_inputs = self.n_inputs if n_inputs is None else n_inputs
        if n_inputs < self.n_inputs:
            raise InputError(
                f"The formula uses x{self.n_inputs - 1}, so it needs {self.n_inputs} inputs; got {n_inputs}."
            )
        require_memory(4 * len(self.clauses) * n_inputs, f"A sign for each of {n_inputs:,} inputs", "Use fewer inputs.")
        signs = np.zeros((len(self.clauses), n_inputs), np.float32)
        for row, cube in zip(signs, self._cubes(), strict=True):
            for variable, value in cube:
                row[variable] = 1 if value else -1
        return signs

    def __call__(self, x: Any) -> np.ndarray:
        """True or False for each row of 0s and 1s."""
        x = np.asarray(x)
        if not x.ndim or x.dtype.kind not in "biuf" or not ((x == 0) | (x == 1)).all():
            raise InputError("A formula takes rows of 0 and 1, as [..., inputs].")
        return np.logical_xor(decided(x, self.signs(x.shape[-1])).any(-1), self.kind == "cnf")

    def __invert__(self) -> "Formula":
        return Formula(map(_flipped, self.clauses), "cnf" if self.kind == "dnf" else "dnf")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Formula):
            return NotImplemented
        ours = self._cubes()
        theirs = other._cubes()
        budget = Budget("these two formulas are equivalent")
        if self.kind == other.kind:
            return implies(ours, theirs, budget) and implies(theirs, ours, budget)
        # One lists where it is true and the other where it is false: together all inputs, and none twice.
        return not any(_given(theirs, cube) for cube in ours) and always_true([*ours, *theirs], budget)

    def __hash__(self) -> int:
        densities = np.linspace(0, 1, 64)
        probes = np.random.default_rng(0).random((self.n_inputs, 64)) < densities
        return hash(self(probes.T).tobytes())

    def __str__(self) -> str:
        is_dnf = self.kind == "dnf"
        if not self.clauses:
            return "false" if is_dnf else "true"
        inner = " & " if is_dnf else " | "
        outer = " | " if is_dnf else " & "
        empty_clause = "true" if is_dnf else "false"
        texts = []
        for clause in self.clauses:
            text = inner.join(f"x{variable}" if value else f"~x{variable}" for variable, value in clause)
            needs_brackets = len(clause) > 1 and len(self.clauses) > 1
            texts.append(f"({text})" if needs_brackets else text or empty_clause)
        return outer.join(texts)

    def __repr__(self) -> str:
        return f"Formula.parse({str(self)!r})"

    def _cubes(self) -> list[Cube]:
        return [frozenset(clause) if self.kind == "dnf" else _flipped(clause) for clause in self.clauses]


def as_formula(formula: Formula | str) -> Formula:
    return formula if isinstance(formula, Formula) else Formula.parse(formula)


def from_signs(signs: Iterable[np.ndarray], kind: str = "dnf") -> Formula:
    dnf = Formula([(variable, row[variable] > 0) for variable in np.flatnonzero(row).tolist()] for row in signs)
    return dnf if kind == "dnf" else ~dnf


def decided(x: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """[..., clauses]: whether each row of `x` matches each row of `Formula.signs`."""
    return x.astype(np.float32) @ signs.T == (signs > 0).sum(1)


def near_misses(clauses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every clause with each of its literals turned round in turn, and the clause that each row is from."""
    owners, variables = np.nonzero(clauses)
    misses = clauses[owners]
    misses[np.arange(len(owners)), variables] *= -1
    return misses, owners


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
            waiting.append(_given(rest, _flipped(one_sign)))
        else:
            shortest = min(rest, key=len)
            variable, _ = max(shortest, key=uses.__getitem__)
            waiting += [_given(rest, frozenset({(variable, value)})) for value in (False, True)]
    return True


def implies(cubes: Iterable[Cube], others: Sequence[Cube], budget: Budget | None = None) -> bool:
    shared = set(others)
    return all(cube in shared or always_true(_given(others, cube), budget) for cube in cubes)


def _flipped(cube: Iterable[Literal]) -> Cube:
    return frozenset((variable, not value) for variable, value in cube)


def _given(cubes: Iterable[Cube], facts: Cube) -> list[Cube]:
    """What remains of the cubes once the `facts` hold."""
    denied = _flipped(facts)
    return [cube if facts.isdisjoint(cube) else cube - facts for cube in cubes if denied.isdisjoint(cube)]
