"""The stages that hold every output feature's eigenpairs: writing them, and reading them from a finished run."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxbil.errors import InputError, StorageError
from jaxbil.language.circuits.stages import in_blocks
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.stage import Stage
from jaxbil.study.runs import Runs
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum

_log = logging.getLogger(__name__)

_BLOCK = 768  # features in a stage; stored runs depend on it
_AFFINE = "affine"
_ALIGNMENT = 64  # bytes


@dataclasses.dataclass(frozen=True)
class _Eigenpairs:
    values: np.ndarray
    vectors: np.ndarray
    converged: np.ndarray


@dataclasses.dataclass(frozen=True)
class _AffineTerms:
    linear: Array | None = None
    constant: Array | None = None


def seed_stages(stages: Stage, seed: int) -> Stage:
    """Where a language run keeps the stages of one seed."""
    return stages / f"seed-{seed}"


def output_stages(stages: Stage, config: Mapping[str, Any]) -> Stage:
    """Where a circuits run keeps what depends on its outputs. Tokens and directions may change within one run."""
    directions = config.get("directions_fingerprint")
    return stages if directions is None else stages / f"outputs-{directions[:16]}"


def decompose_in_stages(
    form: Interaction, rank: int, stages: Stage, progress: bool, memory_budget: float | None = None
) -> Spectrum:
    """Every host gets the whole spectrum. The eigenpairs stay on the host, since they may not fit on a device."""
    own_share = math.ceil(form.n_outputs / hosts.host_count())

    @functools.cache
    def decomposer() -> Decomposer:
        return Decomposer(form, rank, outputs=own_share, memory_budget=memory_budget)

    def save_affine() -> None:
        (stages / _AFFINE).once(_AffineTerms, lambda: affine)

    affine = _AffineTerms(form.linear, form.constant)
    hosts.from_lead(save_affine)  # so that `stored_spectrum` needs no model
    features = form.n_outputs
    blocks = in_blocks(
        _Eigenpairs,
        _block_stages(stages, features),
        lambda starts: _decomposed(decomposer(), starts, features),
        at_once=lambda: math.ceil(decomposer().outputs_at_once / _BLOCK),
    )
    return _joined(blocks, features, affine, progress)


def _decomposed(decomposer: Decomposer, starts: Sequence[int], features: int) -> list[_Eigenpairs]:
    """The blocks with these first features, which ascend, from one call."""
    outputs = np.concatenate([np.arange(start, min(start + _BLOCK, features)) for start in starts])
    pairs = decomposer(outputs)
    arrays = (pairs.values, pairs.vectors, pairs.converged)
    return [_Eigenpairs(*(array[row : row + _BLOCK] for array in arrays)) for row in range(0, len(outputs), _BLOCK)]


def stored_spectrum(runs: Runs, seed: int | None = None) -> Spectrum:
    """Every output feature's eigenpairs, up to the run's highest rank, in the basis of the MLP's input.

    `seed` chooses a seed of a language run. By default it is the one that the run's page shows.
    """
    stages, features = _locate(runs, seed)
    RunFolder(runs.path).require_stages()

    def read_block(stage: Stage) -> _Eigenpairs:
        if (saved := stage.latest_record(_Eigenpairs)) is None:
            raise StorageError(
                f"The eigenpairs in {stage.path} were deleted or are damaged. To compute them again, delete "
                f"{RunFolder(runs.path).results} and repeat the command that made the run."
            )
        return saved[1]

    affine = (stages / _AFFINE).latest_record(_AffineTerms)
    if affine is None and (stages / _AFFINE).steps():
        raise StorageError(
            f"The linear and constant terms in {(stages / _AFFINE).path} are damaged. To compute them again, delete "
            f"{RunFolder(runs.path).results} and repeat the command that made the run."
        )
    blocks = ((start, read_block(stage)) for start, stage in _block_stages(stages, features).items())
    spectrum = _joined(blocks, features, _AffineTerms() if affine is None else affine[1])
    if affine is None:  # as in every run of format 1
        _log.warning(
            "%s holds the eigenpairs without the features' linear and constant terms. To add those, delete its "
            "results.json and repeat the command that made it.",
            runs.path,
        )
    return spectrum


def _locate(runs: Runs, seed: int | None) -> tuple[Stage, int]:
    """The stages of the analysed layer, and its number of output features."""
    stages = RunFolder(runs.path).stages
    table = runs.stored_table()
    experiment = runs.results["experiment"]
    if experiment == "circuits":
        if seed is not None:
            raise InputError(f"{runs.path} analyses one model, and has no seeds. Leave the seed out.")
        return output_stages(stages, runs.config), int(table["features"][0])
    if experiment != "language":
        raise InputError(
            f"{runs.path} holds a {experiment} run, which stores no spectrum. "
            "Give a run of `jaxbil circuits` or language.py."
        )
    finished = table[~table["diverged"]]
    seeds = finished["seed"].tolist()
    if seed is not None and seed not in seeds:
        cause = "diverged" if seed in table["seed"].tolist() else "is not one of its seeds"
        raise InputError(f"{runs.path} has no spectrum for seed {seed!r}, which {cause}. Choose from: {seeds}.")
    return seed_stages(stages, seeds[0] if seed is None else int(seed)), int(finished["features"].iloc[0])


def _block_stages(stages: Stage, features: int) -> dict[int, Stage]:
    return {start: stages / f"spectrum-{start}" for start in range(0, features, _BLOCK)}


def _joined(
    blocks: Iterable[tuple[int, _Eigenpairs]], features: int, affine: _AffineTerms, progress: bool = False
) -> Spectrum:
    """Filled block by block, since a list of the blocks would hold the eigenvectors once more."""
    whole: dict[str, Any] = {}
    with tqdm(desc="Decomposing", total=features, unit="feature", delay=2, disable=not progress) as bar:
        for start, block in blocks:
            for name, array in vars(block).items():
                if name not in whole:
                    whole[name] = _empty((features, *array.shape[1:]), array.dtype)
                whole[name][start : start + _BLOCK] = array
            bar.update(len(block.values))
    whole.update(jax.tree.map(jnp.asarray, vars(affine)))
    # The constructor would copy the eigenvectors to one device, so it gets one feature, whose arrays are then replaced.
    one_feature = Spectrum(**jax.tree.map(lambda array: array[:1], whole))
    return jax.tree.map_with_path(lambda path, _: whole[path[0].name], one_feature)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Aligned, so that a CPU device uses the array where it lies and makes no copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
