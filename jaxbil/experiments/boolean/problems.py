"""Each member's formula and data."""

import dataclasses
import itertools
import zlib
from typing import Any

import numpy as np

from jaxbil import sweep
from jaxbil.analysis.boolean.consecutive import consecutive_formula
from jaxbil.data.samplers import sample, sample_outputs
from jaxbil.errors import ConfigError
from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.logic.families import random_formula
from jaxbil.logic.formula import Formula
from jaxbil.sweep.task import Member

AXES = ("family", "clauses", "outputs", "examples", "positives", "model", "hidden", "embedding")

_MIXED = {"width": (1, 2, 3, 4)}
_PAIRS = {"width": 2, "disjoint": True}
_RANDOM: dict[str, dict[str, Any]] = {
    "random": {},
    "negated": {"negated": 1},
    "mixed": _MIXED,
    "signed": {**_MIXED, "negated": 0.5},
    "cnf": {**_MIXED, "negated": 0.5, "kind": "cnf"},
    "disjoint": {"disjoint": True},
    "pairs": _PAIRS,
    "cnf_pairs": {**_PAIRS, "kind": "cnf"},
    "two_level": _PAIRS,
}
_OWN_SAMPLERS = {"pairs": "sparse", "cnf_pairs": "dense", "or": "rare", "consecutive": "consecutive"}


def members(config: BooleanConfig) -> list[Member]:
    axes = {key: getattr(config, key) for key in AXES}
    if config.formula is not None:
        formula = Formula.parse(config.formula)
        axes.update(family=["given"], clauses=[len(formula.clauses)])
    if max(config.outputs) > 1 and (set(axes["family"]) - {"random", "disjoint"} or config.model != ("relu",)):
        raise ConfigError("Several outputs need model=relu, and the family random or disjoint. Set outputs=1.")
    if "bilinear" in config.model and config.embedding != ("identity",):
        raise ConfigError("A bilinear net learns its own embedding. Set embedding=identity.")

    def inputs(member: Member) -> int:
        if member["family"] == "given":
            return max(1, formula.n_inputs)
        return 2 * member["clauses"] if member["family"] in ("pairs", "cnf_pairs", "or", "two_level") else 32

    return [{**member, "inputs": config.inputs or inputs(member)} for member in sweep.grid(**axes, seed=config.seeds)]


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a member learns. Members that differ only in their nets get the same one."""

    formulas: list[Formula]
    features: list[Formula]  # of a two-level circuit, as far as its formula uses them
    n_inputs: int
    sampler: str
    positives: float
    seed: list[int]

    @classmethod
    def of(cls, config: BooleanConfig, member: Member) -> "Problem":
        family, n, clauses = member["family"], member["inputs"], member["clauses"]
        seed = [member["seed"], zlib.crc32(family.encode()), clauses]
        features: list[Formula] = []
        if family in _RANDOM:
            formulas = [
                random_formula(n, clauses, seed=[*seed, 0, o], **_RANDOM[family]) for o in range(member["outputs"])
            ]
        elif family == "given":
            formulas = [Formula.parse(config.formula or "")]
        else:
            formulas = [Formula([(v, True)] for v in range(n)) if family == "or" else consecutive_formula(n)]
        if family == "two_level":
            formulas, features = _two_levels(formulas[0], [*seed, 4])
        return cls(
            formulas, features, n, config.sampler or _OWN_SAMPLERS.get(family, "general"), member["positives"], seed
        )

    def draw(self, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and labels as [rows, outputs]."""
        seed = [*self.seed, ("train", "valid", "test").index(split) + 1]
        if len(self.formulas) > 1:
            return sample_outputs(self.formulas, count, self.n_inputs, seed)
        x, y = sample(
            self.formulas[0], count, n_inputs=self.n_inputs, sampler=self.sampler, positives=self.positives, seed=seed
        )
        return x, y[:, None]


def _two_levels(pairs: Formula, seed: list[int]) -> tuple[list[Formula], list[Formula]]:
    """An OR of terms `feature & ~other feature`, in which each feature is one of the pairs."""
    count = len(pairs.clauses)
    upper = random_formula(count, max(1, 3 * count // 4), 2, negated=1, seed=seed)
    clauses = []
    for clause in upper.clauses:
        off, on = (pairs.clauses[feature] for feature, _ in sorted(clause, key=lambda literal: literal[1]))
        clauses += [[*on, (variable, False)] for variable, _ in off]
    used = sorted({feature for feature, _ in itertools.chain(*upper.clauses)})
    return [Formula(clauses)], [Formula([pairs.clauses[feature]]) for feature in used]
