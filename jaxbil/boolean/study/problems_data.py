"""Every member's sampled rows, packed into bits."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.boolean.study.config import BooleanConfig
from jaxbil.boolean.study.problems import VALID_EXAMPLES, Problem
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.store import Arrays
from jaxbil.sweep.task import Member

# Members that agree on these share their data. Stored fingerprints hash the values in this order.
_DATA_KEYS = ("family", "clauses", "outputs", "examples", "positives", "seed")
_QUIET_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class SampledData:
    """For each member its problem, and its `packed` rows under "train" and "valid"."""

    problems: list[Problem]
    splits: list[Arrays]
    fingerprint: str


def sample_data(config: BooleanConfig, members: Sequence[Member], progress: bool = False) -> SampledData:
    def sampled(member: Member) -> tuple[Problem, Arrays]:
        problem = Problem.of(config, member)
        train = packed(*problem.draw("train", member["examples"]))
        valid = packed(*problem.draw("valid", VALID_EXAMPLES))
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


def packed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[1 + words, rows]: the labels' bits, then the inputs'. A batch is then a few words a row."""
    return np.concatenate([_words(y), _words(x)])


def unpacked(words: np.ndarray, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and labels that `packed` was given, as 0 and 1."""
    return _bits(words[1:], inputs), _bits(words[:1], outputs)


def _words(bits: np.ndarray) -> np.ndarray:
    padded = np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view("<u4").T


def _bits(words: np.ndarray, count: int) -> np.ndarray:
    row_bytes = np.ascontiguousarray(words.T).view(np.uint8)
    return np.unpackbits(row_bytes, axis=1, count=count, bitorder="little")
