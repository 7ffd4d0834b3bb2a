"""What each member learns: its formulas, and the rows that are sampled for them, packed into bits."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.boolean.codes import consecutive_formula
from jaxbil.boolean.formula import Formula
from jaxbil.boolean.samplers import random_formula, sample, sample_outputs
from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.store import Arrays
from jaxbil.sweep.task import Member

VALID_EXAMPLES = 1000
TEST_EXAMPLES = 2000

_MIXED = {"width": (1, 2, 3, 4)}
_PAIRS = {"width": 2, "disjoint": True}
# The arguments of `random_formula`.
RANDOM_FAMILIES: dict[str, dict[str, Any]] = {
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
_FAMILY_SAMPLERS = {"pairs": "sparse", "cnf_pairs": "dense", "or": "rare", "consecutive": "consecutive"}
# Each use of randomness appends its number to the problem's seed.
_STREAMS = {"formula": 0, "train": 1, "valid": 2, "test": 3, "upper_level": 4}

# Members that agree on these share their data. Stored fingerprints hash the values in this order.
_DATA_KEYS = ("family", "clauses", "outputs", "examples", "positives", "seed")
_QUIET_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Problem:
    """Members that differ only in their nets get the same one. It never depends on the rest of the grid."""

    formulas: list[Formula]  # one for each output
    features: list[Formula]  # of a two-level circuit, as far as its formula uses them
    n_inputs: int
    sampler: str
    positives: float
    seed: list[int]

    @classmethod
    def of(cls, config: BooleanConfig, member: Member) -> "Problem":
        family = member["family"]
        seed = [member["seed"], zlib.crc32(family.encode()), member["clauses"]]
        formulas = _formulas(config, member, seed)
        features: list[Formula] = []
        if family == "two_level":
            formula, features = _two_levels(formulas[0], [*seed, _STREAMS["upper_level"]])
            formulas = [formula]
        sampler = sampler_of(family, config.sampler)
        return cls(formulas, features, member["inputs"], sampler, member["positives"], seed)

    def draw(self, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and labels as [rows, outputs]."""
        seed = [*self.seed, _STREAMS[split]]
        if len(self.formulas) > 1:
            return sample_outputs(self.formulas, count, self.n_inputs, seed)
        x, y = sample(
            self.formulas[0], count, n_inputs=self.n_inputs, sampler=self.sampler, positives=self.positives, seed=seed
        )
        return x, y[:, None]


@dataclasses.dataclass(frozen=True)
class SampledData:
    """For each member its problem, and its `_packed` rows under "train" and "valid"."""

    problems: list[Problem]
    splits: list[Arrays]
    fingerprint: str


def sample_data(config: BooleanConfig, members: Sequence[Member], progress: bool = False) -> SampledData:
    def sampled(member: Member) -> tuple[Problem, Arrays]:
        problem = Problem.of(config, member)
        train = _packed(*problem.draw("train", member["examples"]))
        valid = _packed(*problem.draw("valid", VALID_EXAMPLES))
        return problem, {"train": train, "valid": valid}

    keys = [tuple(member[name] for name in _DATA_KEYS) for member in members]
    distinct = dict(zip(keys, members, strict=True))
    problems = {}
    splits = {}
    with threadpool_limits(1, "blas"):
        results = in_threads(sampled, distinct.values(), cpu_cores())
        bar = tqdm(results, "Sampling", len(distinct), unit="data set", delay=_QUIET_SECONDS, disable=not progress)
        for key, result in zip(distinct, bar, strict=True):
            problems[key], splits[key] = result

    checksums = {str(key): np.uint32(zlib.crc32(rows["train"].tobytes())) for key, rows in splits.items()}
    return SampledData([problems[key] for key in keys], [splits[key] for key in keys], fingerprint(checksums))


def sampler_of(family: str, chosen: str | None) -> str:
    return chosen or _FAMILY_SAMPLERS.get(family, "general")


def unpacked(words: np.ndarray, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and labels that `_packed` was given, as 0 and 1."""
    return _bits(words[1:], inputs), _bits(words[:1], outputs)


def _formulas(config: BooleanConfig, member: Member, seed: list[int]) -> list[Formula]:
    family = member["family"]
    inputs = member["inputs"]
    if config.formula is not None:
        return [Formula.parse(config.formula)]
    if family == "or":
        return [Formula([(variable, True)] for variable in range(inputs))]
    if family == "consecutive":
        return [consecutive_formula(inputs)]
    return [
        random_formula(inputs, member["clauses"], seed=[*seed, _STREAMS["formula"], output], **RANDOM_FAMILIES[family])
        for output in range(member["outputs"])
    ]


def _two_levels(pairs: Formula, seed: list[int]) -> tuple[Formula, list[Formula]]:
    """An OR of terms `feature & ~other feature`, in which each feature is one of the pairs, and the features used."""
    count = len(pairs.clauses)
    upper = random_formula(count, max(1, 3 * count // 4), 2, negated=1, seed=seed)
    clauses = []
    for term in upper.clauses:
        pair_with_value = {value: pairs.clauses[feature] for feature, value in term}
        # A pair is off when either of its variables is.
        clauses += [[*pair_with_value[True], (variable, False)] for variable, _ in pair_with_value[False]]
    used = sorted({feature for feature, _ in itertools.chain(*upper.clauses)})
    return Formula(clauses), [Formula([pairs.clauses[feature]]) for feature in used]


def _packed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[1 + words, rows]: the labels' bits, then the inputs'. A batch is then a few words a row."""
    return np.concatenate([_words(y), _words(x)])


def _words(bits: np.ndarray) -> np.ndarray:
    padded = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view("<u4").T


def _bits(words: np.ndarray, count: int) -> np.ndarray:
    row_bytes = np.ascontiguousarray(words.T).view(np.uint8)
    return np.unpackbits(row_bytes, axis=1, count=count, bitorder="little")
