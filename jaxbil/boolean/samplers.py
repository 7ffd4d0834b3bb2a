"""Random formulas, and inputs on which to train or test a formula."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxbil.boolean.formula import Budget, Formula, always_true, as_formula, decided
from jaxbil.boolean.parsing import MOST_LITERALS, MOST_VARIABLES, Literal
from jaxbil.errors import InputError, suggest
from jaxbil.runtime.resources import require_memory
from jaxbil.tensor.arrays import as_count

Rng = np.random.Generator

_MOST_DRAWN_LITERALS = 2_000_000  # about a gigabyte, and a minute
_MOST_TRIES = 100  # at a formula that is no constant
_MOST_COMPARISONS = 10**10  # of a row with a clause
_REPAIRS = 12
_IDLE_ROUNDS = 20
_SMALLEST_ROUND = 64
_LARGEST_ROUND = 50_000
_BLOCK_COMPARISONS = 2**23  # held in memory at a time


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
    most_literals = MOST_LITERALS if 0 < negated < 1 else _MOST_DRAWN_LITERALS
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


def sample(
    formula: Formula | str,
    count: int,
    *,
    n_inputs: int | None = None,
    sampler: str = "general",
    positives: float = 0.5,
    seed: Any = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Boolean rows and their labels, of which the share `positives` is true. docs/boolean.md describes the samplers.

    >>> x, y = sample("x0 & ~x1", 6, n_inputs=3)
    >>> x.shape, int(y.sum())
    ((6, 3), 3)
    """
    formula = as_formula(formula)
    if sampler not in _PROPOSALS:
        raise InputError(f"Unknown sampler {sampler!r}. {suggest(sampler, _PROPOSALS)}")
    if not 0 < positives < 1:
        raise InputError(f"positives must be between 0 and 1; got {positives}.")
    count = as_count("count", count)
    n_inputs = formula.n_inputs if n_inputs is None else as_count("n_inputs", n_inputs)
    _check_size(count, len(formula.clauses), n_inputs)
    if (value := formula.constant()) is not None:
        raise InputError(f"{str(formula)[:200]} is always {str(value).lower()}, so there is nothing to learn.")

    rng = np.random.default_rng(seed)
    signs = formula.signs(n_inputs)
    y = rng.permutation(np.arange(count) < round(positives * count))
    x = np.empty((count, n_inputs), bool)
    for label in (False, True):
        hit = label ^ (formula.kind == "cnf")
        propose = functools.partial(_PROPOSALS[sampler], rng, signs, hit=hit)
        x[y == label] = _accepted(propose, [(signs, hit)], np.sum(y == label), sampler)
    return x, y


def sample_outputs(formulas: Sequence[Formula], count: int, n_inputs: int, seed: Any) -> tuple[np.ndarray, np.ndarray]:
    """Appendix C: every combination of the DNFs' values is as likely, with 4 to 6 ones for each formula or fewer."""
    _check_size(count, sum(len(formula.clauses) for formula in formulas), n_inputs)
    rng = np.random.default_rng(seed)
    all_signs = [formula.signs(n_inputs) for formula in formulas]

    def propose(wanted: list[tuple[np.ndarray, bool]], size: int) -> np.ndarray:
        planted = np.any([_planted(rng, signs, size, hit) > 0 for signs, hit in wanted], axis=0)
        ones = 4 * len(formulas) + rng.integers(0, 3, size)
        return _filled(rng, planted.astype(float), ones)

    y = rng.random((count, len(formulas))) < 0.5
    x = np.empty((count, n_inputs), bool)
    for labels in np.unique(y, axis=0):
        wanted = list(zip(all_signs, labels, strict=True))
        rows = (y == labels).all(1)
        x[rows] = _accepted(functools.partial(propose, wanted), wanted, rows.sum(), "outputs")
    return x, y


def any_density(rng: Rng, count: int, n_inputs: int) -> np.ndarray:
    return rng.random((count, n_inputs), np.float32) < rng.random((count, 1), np.float32)


def with_ones(rng: Rng, ones: np.ndarray, n_inputs: int) -> np.ndarray:
    """A row for each entry of `ones`, with that many at random places."""
    return _filled(rng, np.zeros((len(ones), n_inputs)), ones)


def avoiding(rng: Rng, signs: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Rows of any density that keep the literals in `fixed`, changed elsewhere to decide no clause if they can."""
    x = np.where(fixed == 0, any_density(rng, *fixed.shape), fixed > 0)
    rows = np.arange(len(fixed))
    for _ in range(_REPAIRS):
        hits, involved = _decided_clauses(x[rows], signs)
        rows = rows[hits > 0]
        hits = hits[hits > 0]
        # Flip a random free variable of a decided clause, and a second where there is much to undo.
        priorities = involved * (fixed[rows] == 0) * rng.random((len(rows), x.shape[1]), np.float32)
        for needed in (0, 4):
            chosen = priorities.argmax(1)
            x[rows, chosen] ^= (priorities.max(1, initial=0) > 0) & (hits > needed)
            priorities[np.arange(len(rows)), chosen] = 0
    return x


def _draw_clauses(
    rng: Rng, n_inputs: int, count: int, widths: list[int], negated: float, disjoint: bool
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


def _check_size(count: int, clauses: int, n_inputs: int) -> None:
    if count * clauses > _MOST_COMPARISONS:
        raise InputError(
            f"{count:,} rows of a formula with {clauses:,} clauses are too many: rows times clauses may be at most "
            f"{_MOST_COMPARISONS:,}. Ask for fewer rows, or use fewer clauses."
        )
    # Bytes for each input: the result and its parts, the floats of one round, and the formula's signs.
    round_rows = min(max(count // 2, _SMALLEST_ROUND), _LARGEST_ROUND)
    per_input = 2 * count + 8 * round_rows + 4 * clauses
    require_memory(
        per_input * n_inputs + 8 * count,
        f"Sampling {count:,} rows of {n_inputs:,} inputs",
        "Ask for fewer rows or inputs.",
    )


def _blocks(x: np.ndarray, signs: np.ndarray) -> list[np.ndarray]:
    """The rows in parts that are small enough to compare with every clause at once."""
    return np.array_split(x, 1 + len(x) * len(signs) // _BLOCK_COMPARISONS)


def _decides_any(x: np.ndarray, signs: np.ndarray) -> np.ndarray:
    return np.concatenate([decided(block, signs).any(1) for block in _blocks(x, signs)])


def _decided_clauses(x: np.ndarray, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many clauses each row decides; and for each row that decides any, a mask of their variables."""
    counts = []
    masks = []
    for block in _blocks(x, signs):
        hits = decided(block, signs)
        counts.append(hits.sum(1))
        masks.append(hits[counts[-1] > 0] @ np.abs(signs) > 0)
    return np.concatenate(counts), np.concatenate(masks)


def _accepted(
    propose: Callable[[int], np.ndarray], wanted: list[tuple[np.ndarray, bool]], count: int, sampler: str
) -> np.ndarray:
    """`wanted` has, for each formula, its signs and whether a row must decide one of its clauses."""
    found: list[np.ndarray] = []
    have = 0
    tried = 0
    while not found or have < count:
        expected_need = 1.1 * (count - have) * (tried + 1) / (have + 1)
        size = int(np.clip(expected_need, _SMALLEST_ROUND, _LARGEST_ROUND))
        rows = propose(size)
        fitting = np.all([_decides_any(rows, signs) == hit for signs, hit in wanted], axis=0)
        found.append(rows[fitting])
        have += len(found[-1])
        tried += size
        if len(found) >= _IDLE_ROUNDS and have < tried / 1000:
            raise InputError(
                f"The {sampler} sampler finds almost no inputs of one label for this formula. "
                'Add inputs, use fewer clauses, or try sampler="general".'
            )
    return np.concatenate(found)[:count]


def _planted(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """A random clause's signs for each row. Unless `hit`, one literal is turned round: a near miss."""
    fixed = signs[rng.integers(len(signs), size=count)]
    if not hit:
        priorities = np.abs(fixed) * (1 + rng.random(fixed.shape, np.float32))
        fixed[np.arange(count), priorities.argmax(1)] *= -1
    return fixed


def _filled(rng: Rng, fixed: np.ndarray, ones: np.ndarray) -> np.ndarray:
    """Rows that keep the literals in `fixed`, with free variables set until there are that many ones."""
    priorities = rng.random(fixed.shape) - 2 * fixed
    last = np.take_along_axis(np.sort(priorities), np.clip(ones, 1, fixed.shape[1])[:, None] - 1, 1)
    return (fixed > 0) | ((fixed == 0) & (priorities <= last) & (ones[:, None] > 0))


def _general(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """A quarter is of any density. The rest decide one clause alone, or miss it by one literal."""
    fixed = _planted(rng, signs, count, hit)
    x = avoiding(rng, signs, fixed)
    loose = rng.random(count) < 0.25
    x[loose] = any_density(rng, loose.sum(), signs.shape[1])
    return x


def _paper(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """Appendix D: a clause or its near miss, among as many ones as the clause has literals, or up to two more."""
    fixed = _planted(rng, signs, count, hit)
    widths = np.abs(fixed).sum(1).astype(int)
    if widths.max() + 2 > signs.shape[1]:
        raise InputError(
            f'The paper\'s sampler needs {widths.max() + 2} inputs here. Add inputs, or use sampler="general".'
        )
    return _filled(rng, fixed, widths + rng.integers(0, 3, count))


def _sparse(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """Figure 1: two to six ones."""
    fixed = _planted(rng, signs, count, True) if hit else np.zeros((count, signs.shape[1]))
    return _filled(rng, fixed, rng.integers(2, 7, count))


def _consecutive(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """Appendix E.2: six ones in a window of eight, among them four in a row or three of those."""
    if signs.shape[1] < 8:
        raise InputError(f"The consecutive sampler needs at least 8 inputs; got {signs.shape[1]}.")
    runs = sum(np.eye(5, 8, shift, np.float32) for shift in range(4))
    window = _filled(rng, _planted(rng, np.asarray(runs), count, hit), np.full(count, 6))
    starts = rng.integers(0, signs.shape[1] - 7, (count, 1))
    x = np.zeros((count, signs.shape[1]), bool)
    np.put_along_axis(x, starts + np.arange(8), window, 1)
    return x


def _independent(density: float, rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    return rng.random((count, signs.shape[1])) < density


# Each proposes rows that decide some clause if `hit`, or else none. Rows that fail at that are thrown away.
_PROPOSALS: dict[str, Callable[..., np.ndarray]] = {
    "general": _general,
    "paper": _paper,
    "sparse": _sparse,
    "consecutive": _consecutive,
    "rare": functools.partial(_independent, 0.043),
    "dense": functools.partial(_independent, 0.75),
}
