"""Fitting any number of a language model's MLPs in the same passes over the text."""

import dataclasses
import logging
import shutil
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxbil import devices
from jaxbil.analysis.passes import Reader
from jaxbil.analysis.quadratic import regression, units
from jaxbil.analysis.quadratic.approximation import Approximation
from jaxbil.analysis.quadratic.regression import Sums
from jaxbil.data.packing import Rows
from jaxbil.data.sampling import Sample
from jaxbil.errors import DataError, InputError
from jaxbil.lm.parts import Feedforward
from jaxbil.lm.transformer import Transformer, parts_of, why_not_quadratic
from jaxbil.resources import release_free_memory, require_memory
from jaxbil.workspace.stage import ArrayGroup, Checkpoint, Stage

_log = logging.getLogger(__name__)

# Tokens for each number that is fitted for an output.
FEWEST_PER_UNKNOWN = 2
USUAL_PER_UNKNOWN = 32

_SIDES = ("mlp-gate", "mlp-up")

_SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 20  # the sums of many layers are large, so saving may take a twentieth of the time


def usual_tokens(mlp: Feedforward) -> int:
    return USUAL_PER_UNKNOWN * regression.unknowns(mlp)


def require_tokens(mlp: Feedforward, tokens: int, remedy: str) -> None:
    unknowns = regression.unknowns(mlp)
    if tokens < FEWEST_PER_UNKNOWN * unknowns:
        raise DataError(
            f"Too little text for the fit: it would get {tokens:,} tokens for its {unknowns:,} numbers an output. It "
            f"needs at least {FEWEST_PER_UNKNOWN * unknowns:,}, and does best with {usual_tokens(mlp):,}. {remedy}"
        )


def check_fit(lm: Transformer, layers: Sequence[int], sample: Sample, remedy: str) -> None:
    """Refuse, before any long work, a fit that has too few tokens or does not fit in memory."""
    mlps = [parts_of(lm).block(layer).mlp for layer in layers]
    cut = f"A repeated document counts once, and each up to {sample.context} tokens."
    require_tokens(mlps[0], sample.tokens, f"{cut} {remedy}")
    for layer, mlp in zip(layers, mlps, strict=True):
        if mlp.is_quadratic and (cause := why_not_quadratic(lm, layer)):
            raise InputError(f"{cause}, which a bilinear MLP's own form would miss. Fit the model without that edit.")
        for edit in parts_of(lm).edits[layer]:
            if edit.point in _SIDES:
                raise InputError(
                    f"Layer {layer} has an edit of {edit.point}, which a form of its weights would miss. "
                    "Fit the model without that edit."
                )
    held = 3 * sum(map(regression.sums_bytes, mlps))  # with the copies that saving makes
    solving = 32 * regression.unknowns(mlps[0]) ** 2
    require_memory(held + solving, f"Fitting {len(layers)} of these layers at once", "Choose fewer layers.")


def fit_layers(
    lm: Transformer, layers: Sequence[int], sample: Sample, stage: Stage | None = None, progress: bool = True
) -> dict[int, Approximation]:
    """With a `stage`, the pass resumes, and the layers that it holds already are not fitted again."""
    fitted = {}
    for layer in layers:
        if stage is not None and (saved := layer_stage(stage, layer).latest_record(Approximation)) is not None:
            fitted[layer] = saved[1]
    if fitted:
        _log.info("Reusing the fit of %d of the %d layers.", len(fitted), len(layers))
    if missing := sorted(set(layers) - set(fitted)):
        usual = usual_tokens(parts_of(lm).block(missing[0]).mlp)
        shortfall = f" The fit does best with {usual:,}." if sample.tokens < usual else ""
        _log.info("Fitting on %s tokens.%s", f"{sample.tokens:,}", shortfall)
        sums_stage = None if stage is None else stage / "sums"
        sums = _sum_over_text(Reader(lm), missing, sample.rows(), sums_stage, progress)
        for layer in tqdm(missing, "Solving", unit="layer", delay=2, disable=not progress):
            mlp = parts_of(lm).block(layer).mlp
            fitted[layer] = regression.solve(mlp, sums.pop(layer), lm.interaction(layer) if mlp.is_quadratic else None)
            if stage is not None:
                layer_stage(stage, layer).save_record(fitted[layer])
        if sums_stage is not None:
            shutil.rmtree(sums_stage.path, ignore_errors=True)
    return {layer: jax.device_put(fitted[layer]) for layer in layers}


def layer_stage(stage: Stage, layer: int) -> Stage:
    return stage / f"layer-{layer}"


def at_layers(
    reader: Reader, batch: Rows, layers: Sequence[int], points: Sequence[str]
) -> Iterator[tuple[int, list[Array]]]:
    """One pass up to the last of `layers`, which ascend, with each one's values at `points`."""
    stream = reader.embed(batch)
    for layer in layers:
        stream, values = stream.up_to(layer).advance(points)
        yield layer, values


def _sum_over_text(
    reader: Reader, layers: Sequence[int], rows: Rows, stage: Stage | None, progress: bool
) -> dict[int, Sums]:
    done, sums = _saved_sums(stage, layers) or (0, _start_sums(reader, layers, rows))
    sums = devices.place(sums, devices.WHOLE)
    mlp = reader.parts.block(layers[0]).mlp
    sides = () if mlp.is_quadratic else _SIDES[: 1 + mlp.gated]
    next_save = time.monotonic() + _SAVE_SECONDS
    left = Rows(*(array[done:] for array in rows))
    total = int(rows.counted.sum())
    initial = total - int(left.counted.sum())
    with tqdm(desc="Fitting", total=total, initial=initial, unit="token", delay=2, disable=not progress) as bar:
        for batch in reader.batches(left):
            counted = jnp.asarray(batch.counted)
            for layer, values in at_layers(reader, batch, layers, ("mlp-in", "mlp-raw", *sides)):
                sums[layer] = regression.add_tokens(sums[layer], counted, *values)
            jax.block_until_ready(sums)  # or batches would queue up in memory
            bar.update(int(batch.counted.sum()))
            done += len(batch.tokens)
            if stage is not None and (started := time.monotonic()) >= next_save:
                _save_sums(stage, done, sums)
                next_save = started + max(_SAVE_SECONDS, _WORK_PER_SAVE * (time.monotonic() - started))
    return sums


def _start_sums(reader: Reader, layers: Sequence[int], rows: Rows) -> dict[int, Sums]:
    """The units are fitted on the first rows, which hold documents from all over the text."""
    first_rows = int(np.searchsorted(rows.counted.sum(1).cumsum(), units.TOKENS)) + 1
    inputs: dict[int, list[np.ndarray]] = {layer: [] for layer in layers}
    for batch in reader.batches(Rows(*(array[:first_rows] for array in rows))):
        for layer, [x] in at_layers(reader, batch, layers, ["mlp-in"]):
            inputs[layer].append(np.asarray(x)[batch.counted])
    sums = {}
    for layer in layers:
        mlp = reader.parts.block(layer).mlp
        sums[layer] = regression.empty_sums(
            mlp, units.fit_units(mlp, np.concatenate(inputs.pop(layer))[: units.TOKENS])
        )
    return sums


def _save_sums(stage: Stage, rows: int, sums: dict[int, Sums]) -> None:
    groups = []
    for layer, one in sums.items():
        arrays = {**vars(one.units), **{f"band-{start}": band for start, band in one.bands.items()}}
        groups.append(ArrayGroup(jax.device_get(arrays), {"layer": layer}))
    stage.save(Checkpoint(rows, groups))
    release_free_memory()


def _saved_sums(stage: Stage | None, layers: Sequence[int]) -> tuple[int, dict[int, Sums]] | None:
    """How many rows an interrupted pass had read, and its sums, if it was over these layers."""

    def read(checkpoint: Checkpoint) -> tuple[int, dict[int, Sums]]:
        sums = {}
        for group in checkpoint.groups:
            arrays = jax.device_put(dict(group.arrays))
            its_units = units.Units(*(arrays.pop(field.name) for field in dataclasses.fields(units.Units)))
            bands = {name.removeprefix("band-"): band for name, band in arrays.items()}
            sums[group.facts["layer"]] = Sums(its_units, bands)
        return checkpoint.step, sums

    if stage is None or (saved := stage.latest_or_none(read)) is None:
        return None
    rows, sums = saved
    if not sums.keys() >= set(layers):
        shutil.rmtree(stage.path)
        return None
    _log.info("Resuming the fit from row %d.", rows)
    return rows, {layer: sums[layer] for layer in layers}
