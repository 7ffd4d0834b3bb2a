"""The stages that hold every output feature's eigenpairs: writing them, and reading them from a finished run."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.errors import InputError, StorageError
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.runtime.resources import require_memory
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.stage import Stage
from jaxbil.study.runs import Runs
from jaxbil.tensor.decomposition import Decomposer
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum

_log = logging.getLogger(__name__)

_BLOCK = 768  # features in a stage; stored runs depend on it
_SPECTRUM = "spectrum"
_AFFINE = "affine"
_ALIGNMENT = 64  # bytes


@dataclasses.dataclass(frozen=True)
class _Block:
    values: np.ndarray
    vectors: np.ndarray
    converged: np.ndarray


@dataclasses.dataclass(frozen=True)
class _AffineTerms:
    linear: Array | None = None
    constant: Array | None = None


def member_folder(mlp: str, seed: int) -> str:
    """The name under which a language run keeps one transformer's stages, and its models."""
    return f"seed-{seed}" if mlp == "bilinear" else f"seed-{seed}-{mlp}"


def member_table(runs: Runs) -> pd.DataFrame:
    """A language run's table. In one that was stored before the key `mlp` existed, every member is bilinear."""
    table = runs.stored_table()
    return table if "mlp" in table else table.assign(mlp="bilinear")


def analysed_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Without the members that diverged, or whose SAEs did. A run's record and its page are of the first."""
    return table.dropna(subset="layer")


def output_stages(stages: Stage, config: Mapping[str, Any]) -> Stage:
    """Where a circuits run keeps what depends on its outputs. Tokens and directions may change within one run."""
    directions = config.get("directions_fingerprint")
    return stages if directions is None else stages / f"outputs-{directions[:16]}"


def decompose_in_stages(
    form: Interaction, rank: int, stages: SharedStages, memory_budget: float | None = None
) -> Spectrum:
    """The eigenpairs stay on the host, since they may not fit on a device."""
    features = form.n_outputs
    needed = features * rank * form.n_inputs * form.left.dtype.itemsize
    require_memory(needed, f"Holding {rank:,} eigenvectors for each of {features:,} features", "Lower the ranks.")

    own_share = math.ceil(features / stages.host_count)  # asked here, since a host that computes a block is alone

    @functools.cache
    def decomposer() -> Decomposer:
        return Decomposer(form, rank, outputs=own_share, memory_budget=memory_budget)

    affine = _AffineTerms(form.linear, form.constant)
    stages.once(_AFFINE, _AffineTerms, lambda: affine)  # so that `stored_spectrum` needs no model
    blocks = stages.in_blocks(
        _SPECTRUM,
        _Block,
        range(0, features, _BLOCK),
        lambda starts: _decomposed(decomposer(), starts, features),
        at_once=lambda: math.ceil(decomposer().outputs_at_once / _BLOCK),
    )
    with stages.bar("Decomposing", features, "feature") as bar:
        return _joined(blocks, features, affine, bar.update)


def _decomposed(decomposer: Decomposer, starts: Sequence[int], features: int) -> list[_Block]:
    """The blocks with these first features, which ascend, from one call."""
    outputs = np.concatenate([np.arange(start, min(start + _BLOCK, features)) for start in starts])
    pairs = decomposer(outputs)
    arrays = (pairs.values, pairs.vectors, pairs.converged)
    return [_Block(*(array[row : row + _BLOCK] for array in arrays)) for row in range(0, len(outputs), _BLOCK)]


def stored_spectrum(runs: Runs, seed: int | None = None, mlp: str | None = None) -> Spectrum:
    """Every output feature's eigenpairs, up to the run's highest rank, in the basis of the MLP's input.

    `seed` and `mlp` choose a member of a language run. By default it is the first, which the run's page shows.
    """
    stages, features = _locate(runs, seed, mlp)
    RunFolder(runs.path).require_stages()

    def read_block(stage: Stage) -> _Block:
        if (saved := stage.latest_record(_Block)) is None:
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
    blocks = ((start, read_block(stages / f"{_SPECTRUM}-{start}")) for start in range(0, features, _BLOCK))
    spectrum = _joined(blocks, features, _AffineTerms() if affine is None else affine[1])
    if affine is None:  # as in every run of format 1
        _log.warning(
            "%s holds the eigenpairs without the features' linear and constant terms. To add those, delete its "
            "results.json and repeat the command that made it.",
            runs.path,
        )
    return spectrum


def _locate(runs: Runs, seed: int | None, mlp: str | None) -> tuple[Stage, int]:
    """The stages of the analysed layer, and its number of output features."""
    stages = RunFolder(runs.path).stages
    experiment = runs.results["experiment"]
    if experiment == "circuits":
        if seed is not None or mlp is not None:
            raise InputError(f"{runs.path} analyses one model, and has no seeds or twins. Leave seed and mlp out.")
        return output_stages(stages, runs.config), int(runs.stored_table()["features"][0])
    if experiment != "language":
        raise InputError(
            f"{runs.path} holds a {experiment} run, which stores no spectrum. "
            "Give a run of `jaxbil circuits` or language.py."
        )
    table = member_table(runs)
    for key, value in {"mlp": mlp, "seed": seed}.items():
        if value is None:
            continue
        finished = analysed_rows(table)[key].unique().tolist()
        if value not in finished:
            cause = "diverged, or whose SAEs did" if value in table[key].tolist() else f"is not one of its {key}s"
            raise InputError(
                f"{runs.path} has no spectrum for {key} {value!r}, which {cause}. Choose from: {finished}."
            )
        table = table[table[key] == value]
    row = analysed_rows(table).iloc[0]
    return stages / member_folder(row.mlp, row.seed), int(row.features)


def _joined(
    blocks: Iterable[tuple[int, _Block]],
    features: int,
    affine: _AffineTerms,
    on_block: Callable[[int], object] = lambda count: None,
) -> Spectrum:
    """Filled block by block, since a list of the blocks would hold the eigenvectors once more."""
    whole: dict[str, Any] = {}
    for start, block in blocks:
        for name, array in vars(block).items():
            if name not in whole:
                whole[name] = _empty((features, *array.shape[1:]), array.dtype)
            whole[name][start : start + _BLOCK] = array
        on_block(len(block.values))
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
