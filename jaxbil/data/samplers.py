"""Inputs on which to train or test a Boolean formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxbil.errors import InputError, suggest
from jaxbil.logic.formula import Formula, as_formula, decided
from jaxbil.tensor.arrays import as_count

Rng = np.random.Generator

_REPAIRS = 12
_IDLE_ROUNDS = 20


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
    formula, rng = as_formula(formula), np.random.default_rng(seed)
    if sampler not in _PROPOSALS:
        raise InputError(f"Unknown sampler {sampler!r}. {suggest(sampler, _PROPOSALS)}")
    if not 0 < positives < 1:
        raise InputError(f"positives must be between 0 and 1; got {positives}.")
    if not formula.clauses or formula == Formula([[]], formula.kind):
        value = "true" if bool(formula.clauses) == (formula.kind == "dnf") else "false"
        raise InputError(f"{formula} is always {value}, so there is nothing to learn.")
    signs, y = formula.signs(n_inputs), rng.permutation(np.arange(as_count("count", count)) < round(positives * count))
    x = np.empty((count, signs.shape[1]), bool)
    for label in (False, True):
        hit = label ^ (formula.kind == "cnf")
        propose = functools.partial(_PROPOSALS[sampler], rng, signs, hit=hit)
        x[y == label] = _accepted(propose, [(signs, hit)], np.sum(y == label), sampler)
    return x, y


def sample_outputs(formulas: Sequence[Formula], count: int, n_inputs: int, seed: Any) -> tuple[np.ndarray, np.ndarray]:
    """Appendix C: every combination of the DNFs' values is as likely, with 4 to 6 ones for each formula or fewer."""
    rng, signs = np.random.default_rng(seed), [formula.signs(n_inputs) for formula in formulas]
    y, x = rng.random((count, len(signs))) < 0.5, np.empty((count, n_inputs), bool)
    for labels in np.unique(y, axis=0):

        def propose(size: int, labels: np.ndarray = labels) -> np.ndarray:
            planted = [_planted(rng, own, size, hit) > 0 for own, hit in zip(signs, labels, strict=True)]
            return _filled(rng, np.any(planted, axis=0) * 1.0, 4 * len(signs) + rng.integers(0, 3, size))

        wanted = (y == labels).all(1)
        x[wanted] = _accepted(propose, list(zip(signs, labels, strict=True)), wanted.sum(), "outputs")
    return x, y


def any_density(rng: Rng, count: int, n_inputs: int) -> np.ndarray:
    return rng.random((count, n_inputs), np.float32) < rng.random((count, 1), np.float32)


def with_ones(rng: Rng, ones: np.ndarray, n_inputs: int) -> np.ndarray:
    """A row for each entry of `ones`, with that many at random places."""
    return _filled(rng, np.zeros((len(ones), n_inputs)), ones)


def avoiding(rng: Rng, signs: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Rows of any density that keep the literals in `fixed`, changed elsewhere to decide no clause if they can."""
    x, rows = np.where(fixed == 0, any_density(rng, *fixed.shape), fixed > 0), np.arange(len(fixed))
    for _ in range(_REPAIRS):
        hits = decided(x[rows], signs)
        rows, hits = rows[hits.any(1)], hits[hits.any(1)]
        # Flip a free variable of a decided clause, by lot, and a second where there is much to undo.
        lots = (hits @ np.abs(signs) > 0) * (fixed[rows] == 0) * rng.random((len(rows), x.shape[1]), np.float32)
        for needed in (0, 4):
            chosen = lots.argmax(1)
            x[rows, chosen] ^= (lots.max(1, initial=0) > 0) & (hits.sum(1) > needed)
            lots[np.arange(len(rows)), chosen] = 0
    return x


def _accepted(
    propose: Callable[[int], np.ndarray], wanted: list[tuple[np.ndarray, bool]], count: int, sampler: str
) -> np.ndarray:
    """`wanted` has, for each formula, its signs and whether a row must decide one of its clauses."""
    found: list[np.ndarray] = []
    have, tried = 0, 0
    while not found or have < count:
        size = int(np.clip(1.1 * (count - have) * (tried + 1) / (have + 1), 64, 50_000))
        rows = propose(size)
        found.append(rows[np.all([decided(rows, signs).any(1) == hit for signs, hit in wanted], axis=0)])
        have, tried = have + len(found[-1]), tried + size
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
        fixed[np.arange(count), (np.abs(fixed) * (1 + rng.random(fixed.shape, np.float32))).argmax(1)] *= -1
    return fixed


def _filled(rng: Rng, fixed: np.ndarray, ones: np.ndarray) -> np.ndarray:
    """Rows that keep the literals in `fixed`, with free variables set until there are that many ones."""
    lots = rng.random(fixed.shape) - 2 * fixed
    last = np.take_along_axis(np.sort(lots), np.clip(ones, 1, fixed.shape[1])[:, None] - 1, 1)
    return (fixed > 0) | ((fixed == 0) & (lots <= last) & (ones[:, None] > 0))


def _general(rng: Rng, signs: np.ndarray, count: int, hit: bool) -> np.ndarray:
    """A quarter is of any density. The rest decide one clause alone, or miss it by one literal."""
    fixed = _planted(rng, signs, count, hit)
    x, loose = avoiding(rng, signs, fixed), rng.random(count) < 0.25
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
    window, x = (
        _filled(rng, _planted(rng, np.asarray(runs), count, hit), np.full(count, 6)),
        np.zeros((count, signs.shape[1]), bool),
    )
    np.put_along_axis(x, rng.integers(0, signs.shape[1] - 7, (count, 1)) + np.arange(8), window, 1)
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
