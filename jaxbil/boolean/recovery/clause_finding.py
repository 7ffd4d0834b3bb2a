"""A net's DNF from its weights: find the clauses that stand out, explain them away, and look again."""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from jaxbil.boolean.formula import from_signs, implies, near_misses
from jaxbil.boolean.recovery import WIDEST
from jaxbil.boolean.recovery.evidence import Evidence, ExpectedNet, against_the_others, clause_chances, with_literals

UNLIKELY = 0.25  # a chance of being decided, below which the clauses count as false

_ROUNDS = 30
_BEAM = 96
_GROWN = 6 * _BEAM  # extensions that are scored in full
_COMMON_SLOPE = 0.5  # the share of a literal's slope in any context that does not count for it in this one
_TESTS = 100  # in a round
_RIVAL = 0.6  # a round adds the clauses with this share of its greatest margin
_ADDITIONS = 2  # of one clause, so that adding and pruning cannot take turns for ever
_MILDER = 0.4  # the share of the explaining away that a second look keeps
# Of a neuron's largest weight. The last parts weights from zeros that an embedding has rounded.
_STRONG = (0.75, 0.5, 0.25, 1e-4)
_LONGEST_CLIMB = 8  # literals


def find_clauses(net: ExpectedNet, density: float, most: int) -> np.ndarray:
    """The net's DNF among inputs of about this density, as rows of signs. It stops beyond the `most` clauses."""
    clauses = np.zeros((0, net.n_inputs))
    additions: Counter[bytes] = Counter()
    for _ in range(_ROUNDS):
        evidence = Evidence(net, clauses, density)
        for candidates in _looks(evidence):
            grown = _with_best(evidence, candidates, additions)
            if len(grown) > len(clauses):
                break
        if len(clauses) < len(grown) <= most:
            clauses = grown
            continue
        clauses = _pruned(net, grown, density)
        if np.array_equal(clauses, grown) or len(clauses) > most:
            return clauses
    return _pruned(net, clauses, density)


def with_wide_clauses(net: ExpectedNet, clauses: np.ndarray, density: float) -> np.ndarray:
    """The clauses, with those of any width that the weights lead to. They stay as they are if none is wide.

    A trained net is true in many corners by accident, so a further clause must rival those that are known.
    """
    margins = [
        others.margin(row) for others, row in zip(against_the_others(net, clauses, density), clauses, strict=True)
    ]
    least_margin = _RIVAL * np.median(margins or [0])
    evidence = Evidence(net, clauses, density)
    for candidate in stray_literals(evidence)[:_TESTS]:
        if _is_implied(candidate, evidence.known):
            continue
        clause = _shortened(evidence, candidate)
        (_,), (miss,) = evidence.levels(clause[None])
        if miss <= 0 < evidence.worst_case(clause) and evidence.margin(clause) > least_margin:
            evidence = Evidence(net, np.vstack([evidence.known, clause]), density)
    if not has_wide(evidence.known[len(clauses) :]):
        return clauses
    # The earlier ones are tested first, since they may be parts of a wide clause.
    return _pruned(net, evidence.known[::-1], density)


def has_wide(clauses: np.ndarray) -> bool:
    return bool(np.any(np.count_nonzero(clauses, axis=1) > WIDEST))


def stray_literals(evidence: Evidence) -> np.ndarray:
    """Sets of literals at which the mean logit is true although no known clause is, the highest first."""
    fixed = _distinct(np.vstack([_strong_literals(evidence, +1), _climbed(evidence)]))
    chances = evidence.chances(fixed)
    logits = np.where(clause_chances(chances, evidence.known).sum(1) < UNLIKELY, evidence.net.logits(chances), 0)
    return fixed[np.argsort(-logits, kind="stable")[: np.sum(logits > 0)]]


def vetoing_literals(evidence: Evidence) -> np.ndarray:
    """Sets of literals at which the mean logit is false although they hold a known clause."""
    against = _strong_literals(evidence, -1)
    vetoes = [against[:0]]
    for clause in evidence.known:
        fixed = np.where(clause == 0, against, clause)
        vetoes.append(fixed[evidence.net.logits(with_literals(fixed, evidence.density)) <= 0])
    return np.vstack(vetoes)


def _climbed(evidence: Evidence) -> np.ndarray:
    """The literals that most raise the mean logit, added one by one until it is true, but deciding no known clause.

    A trained net spreads a clause over many neurons, of which none need show it alone.
    """
    fixed = np.zeros((1, evidence.net.n_inputs))
    for _ in range(min(_LONGEST_CLIMB, evidence.net.n_inputs)):
        slopes = evidence.net.slopes(evidence.chances(fixed))
        steepest = np.argsort(np.where(fixed[0] == 0, -np.abs(slopes[0]), np.inf))[: min(_BEAM, np.sum(fixed == 0))]
        grown = fixed + np.sign(slopes) * (steepest[:, None] == np.arange(fixed.shape[1]))
        grown = grown[~_contains_any(grown, evidence.known)]
        if not len(grown):
            break
        logits = evidence.logits(grown)
        fixed = grown[[logits.argmax()]]
        if logits.max() > 0:
            break
    return fixed


def _strong_literals(evidence: Evidence, side: int) -> np.ndarray:
    """Those with which each neuron, or the whole net, most raises the logit, or with a `side` of -1 lowers it.

    They lead to clauses that are too wide for the beam, and too rare to move the net's mean.
    """
    net = evidence.net
    slopes = net.slopes(evidence.chances(np.zeros((1, net.n_inputs))))
    rows = side * np.vstack([net.w1 * np.sign(net.w2)[:, None], slopes])
    sizes = np.abs(rows)
    sets = [np.sign(rows) * (sizes > share * sizes.max(1, keepdims=True)) for share in _STRONG]
    sets[-1] = sets[-1][~sets[-1].all(1)]  # every weight of a trained neuron would make a whole input
    return _distinct(np.vstack(sets))


def _looks(evidence: Evidence) -> Iterator[np.ndarray]:
    """Lists of candidates, of which a later one is needed only if the earlier ones have nothing to add."""
    nothing = np.zeros((1, evidence.net.n_inputs))
    background = evidence.chances(nothing)
    yield _candidates(evidence, nothing, background)
    if len(evidence.known):
        # Explaining a clause away makes its literals rare, which hides the clauses that share them.
        milder = _MILDER * background + (1 - _MILDER) * evidence.density
        yield _candidates(evidence, nothing, milder)
        yield _candidates(evidence, nothing, np.full_like(background, evidence.density))
        if len(shared := _pairs(evidence.known)):
            yield _candidates(evidence, shared, milder)


def _pairs(clauses: np.ndarray) -> np.ndarray:
    """Every two literals of one clause."""
    variables = np.arange(clauses.shape[1])
    pairs = [
        clause * np.isin(variables, pair)
        for clause in clauses
        for pair in itertools.combinations(np.flatnonzero(clause), 2)
    ]
    return _distinct(np.reshape(pairs, (-1, len(variables))))


def _candidates(evidence: Evidence, beam: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Of each greater width, the sets of literals that stand highest above their near misses, by beam search."""
    net = evidence.net
    common_slopes = net.slopes(background)
    candidates = [beam[:0]]
    for width in range(np.count_nonzero(beam[0]) + 1, min(WIDEST, net.n_inputs) + 1):
        slopes = net.slopes(with_literals(beam, background))
        promise = np.stack([slopes, -slopes])
        if width > 1:
            promise -= _COMMON_SLOPE * np.maximum(np.stack([common_slopes, -common_slopes]), 0)
        grown = _grown(beam, promise)
        grown = grown[~_contains_any(grown, evidence.known)]
        if width == WIDEST or not len(grown):
            return np.vstack([*candidates, grown])  # at full width, `Evidence` is the better judge
        levels = net.logits(with_literals(grown, background))
        misses = net.logits(with_literals(near_misses(grown)[0], background)).reshape(-1, width)
        beam = grown[np.argsort(misses.max(1) - levels, kind="stable")[:_BEAM]]
        candidates.append(beam)
    return np.vstack(candidates)


def _grown(beam: np.ndarray, promise: np.ndarray) -> np.ndarray:
    """The beam's rows with one more literal. `promise` is [plain or negated, rows, variables]."""
    promise = np.where(beam == 0, promise, -np.inf)
    count = min(_GROWN, np.isfinite(promise).sum())
    best = np.argpartition(-promise, count - 1, axis=None)[:count]
    negated, parents, variables = np.unravel_index(best, promise.shape)
    grown = beam[parents]
    grown[np.arange(count), variables] = 1 - 2 * negated
    return _distinct(grown)


def _with_best(evidence: Evidence, candidates: np.ndarray, additions: Counter[bytes]) -> np.ndarray:
    """The known clauses and the best candidates, each of which is tested with the better ones explained away."""
    candidates = candidates[[additions[_key(clause)] < _ADDITIONS for clause in candidates]]
    estimates = evidence.estimated_margins(candidates)
    greatest = 0.0
    for _ in range(min(_TESTS, len(candidates))):
        best = estimates.argmax()
        if estimates[best] <= _RIVAL * greatest:
            break
        estimates[best] = 0
        clause = candidates[best]
        margin = 0 if _is_implied(clause, evidence.known) else evidence.margin(clause)
        if margin <= _RIVAL * max(greatest, estimates.max()):
            estimates[best] = margin  # it gets another turn if the rest disappoint
            continue
        evidence = Evidence(evidence.net, np.vstack([evidence.known, clause]), evidence.density)
        additions[_key(clause)] += 1
        greatest = max(greatest, margin)
    return evidence.known


def _pruned(net: ExpectedNet, clauses: np.ndarray, density: float) -> np.ndarray:
    """Without the clauses that fail once all others are explained away, and the literals that they do not need."""
    for index in reversed(range(len(clauses))):  # the last found are the least sure
        others = Evidence(net, np.delete(clauses, index, 0), density)
        clause = _shortened(others, clauses[index])
        is_kept = not _is_implied(clause, others.known) and others.margin(clause) > 0
        clauses = np.insert(others.known, index, clause, 0) if is_kept else others.known
    return clauses


def _shortened(others: Evidence, clause: np.ndarray) -> np.ndarray:
    while np.count_nonzero(clause) > 1:
        misses, _ = near_misses(clause[None])
        logits = others.logits(misses)
        shorter = (clause + misses[logits.argmax()]) / 2
        if logits.max() <= 0 or others.worst_case(shorter) <= 0:
            break
        clause = shorter
    return clause


def _contains_any(rows: np.ndarray, clauses: np.ndarray) -> np.ndarray:
    return (rows @ clauses.T == np.abs(clauses).sum(1)).any(1)


def _is_implied(clause: np.ndarray, others: np.ndarray) -> bool:
    """Whether the others are true wherever the clause is."""
    return implies(map(frozenset, from_signs([clause]).clauses), [*map(frozenset, from_signs(others).clauses)])


def _distinct(rows: np.ndarray) -> np.ndarray:
    return rows[list({_key(row): index for index, row in enumerate(rows)}.values())]


def _key(clause: np.ndarray) -> bytes:
    return clause.astype(np.int8).tobytes()
