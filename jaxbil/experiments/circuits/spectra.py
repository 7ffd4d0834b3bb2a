"""The stages that hold every output feature's eigenpairs: writing them, and reading them from a finished run."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from tqdm import tqdm

from jaxbil.errors import InputError, StorageError
from jaxbil.resources import require_memory
from jaxbil.runs import Runs
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum
from jaxbil.workspace.folder import RunFolder
from jaxbil.workspace.stage import Stage

_log = logging.getLogger(__name__)

_BLOCK = 768  # features in a stage; stored runs depend on it
_AFFINE = "affine"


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


def check_size(features: int, rank: int, width: int) -> None:
    require_memory(
        8 * features * rank * width, f"Keeping {rank} eigenvectors of {features} features", "Lower the ranks."
    )


def decompose_in_stages(
    form: Interaction, rank: int, stages: Stage, progress: bool, memory_budget: float | None = None
) -> Spectrum:
    # Saved so that `stored_spectrum` needs no model.
    affine = (stages / _AFFINE).once(_AffineTerms, lambda: _AffineTerms(form.linear, form.constant))
    with tqdm(desc="Decomposing", total=form.n_outputs, unit="feature", delay=2, disable=not progress) as bar:
        return _joined(_blocks(form, rank, stages, memory_budget, bar), form.n_outputs, affine)


def _blocks(
    form: Interaction, rank: int, stages: Stage, memory_budget: float | None, bar: tqdm
) -> Iterator[tuple[int, _Eigenpairs]]:
    """Each block with its first feature: the saved ones, and then the others, as many at once as fill the devices."""
    block_stages = _block_stages(stages, form.n_outputs)
    missing = []
    for start, stage in block_stages.items():
        if (saved := stage.latest_record(_Eigenpairs)) is None:
            missing.append(start)
        else:
            bar.update(len(saved[1].values))
            yield start, saved[1]
    if not missing:
        return
    decomposer = Decomposer(form, rank, memory_budget=memory_budget)
    at_once = math.ceil(decomposer.outputs_at_once / _BLOCK)
    for first in range(0, len(missing), at_once):
        starts = missing[first : first + at_once]
        for start, block in zip(starts, _decomposed(decomposer, starts, form.n_outputs), strict=True):
            block_stages[start].save_record(block)
            bar.update(len(block.values))
            yield start, block


def _decomposed(decomposer: Decomposer, starts: Sequence[int], features: int) -> list[_Eigenpairs]:
    """The blocks with these first features, which ascend, from one call."""
    outputs = np.concatenate([np.arange(start, min(start + _BLOCK, features)) for start in starts])
    spectrum = decomposer(outputs)
    arrays = [np.asarray(array) for array in (spectrum.values, spectrum.vectors, spectrum.converged)]
    return [_Eigenpairs(*(array[row : row + _BLOCK] for array in arrays)) for row in range(0, len(outputs), _BLOCK)]


def stored_spectrum(runs: Runs, seed: int | None = None) -> Spectrum:
    """Every output feature's eigenpairs, up to the run's highest rank, in the basis of the MLP's input.

    `seed` chooses a seed of a language run. By default it is the one that the run's page shows.
    """
    stages, features = _locate(runs, seed)

    def read_block(stage: Stage) -> _Eigenpairs:
        if (saved := stage.latest_record(_Eigenpairs)) is None:
            raise StorageError(
                f"The eigenpairs in {stage.path} were deleted or are damaged. To compute them again, delete "
                f"{RunFolder(runs.path).results} and repeat the command that made the run."
            )
        return saved[1]

    affine = (stages / _AFFINE).latest_record(_AffineTerms)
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


def _joined(blocks: Iterable[tuple[int, _Eigenpairs]], features: int, affine: _AffineTerms) -> Spectrum:
    """Filled block by block, since a list of the blocks would hold the eigenvectors once more."""
    whole: dict[str, np.ndarray] = {}
    for start, block in blocks:
        for name, array in vars(block).items():
            if name not in whole:
                whole[name] = np.empty((features, *array.shape[1:]), array.dtype)
            whole[name][start : start + _BLOCK] = array
    return Spectrum(**whole, linear=affine.linear, constant=affine.constant)
