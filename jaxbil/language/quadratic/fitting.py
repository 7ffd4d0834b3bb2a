"""The fit's pass over the text, which leaves each layer's sums. The hosts share its batches."""

import dataclasses
import functools
import itertools
import logging
import shutil
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxbil.language.outliers import Outliers
from jaxbil.language.passes import Reader
from jaxbil.language.quadratic import regression, regression_units
from jaxbil.language.quadratic.regression import Sums
from jaxbil.language.text.tokens_packing import Rows
from jaxbil.runtime import devices
from jaxbil.runtime.resources import release_free_memory
from jaxbil.storage.stage import ArrayGroup, Checkpoint, Stage

_log = logging.getLogger(__name__)

SIDES = ("mlp-gate", "mlp-up")

_SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 20  # the sums of many layers are large, so saving may take a twentieth of the time


Summed = tuple[dict[int, Sums], dict[int, Outliers]]  # each by layer


def sum_over_text(reader: Reader, layers: Sequence[int], rows: Rows, stage: Stage | None, progress: bool) -> Summed:
    """The lead's sums hold the whole text, and the other hosts' nothing."""
    done, (sums, found) = _first_sums(reader, layers, rows, stage)
    limits = {layer: one.limits for layer, one in found.items()}
    sums = devices.place(sums, devices.WHOLE)
    mlp = reader.parts.block(layers[0]).mlp
    sides = () if mlp.is_quadratic else SIDES[: 1 + mlp.gated]
    next_save = time.monotonic() + _SAVE_SECONDS

    def is_time_to_save() -> bool:
        return time.monotonic() >= next_save

    left = Rows(*(array[done:] for array in rows))
    total = int(rows.counted.sum())
    initial = total - int(left.counted.sum())
    batches = reader.batches(left)
    with tqdm(desc="Fitting", total=total, initial=initial, unit="token", delay=2, disable=not progress) as bar:
        while some := list(itertools.islice(batches, hosts.host_count())):
            for batch in hosts.own_share(some):
                masks = {}
                for layer, counted, values in reader.counted_at(batch, limits, ("mlp-in", "mlp-raw", *sides)):
                    sums[layer] = regression.add_tokens(sums[layer], counted, *values)
                    masks[layer] = counted
                for layer, counted in jax.device_get(masks).items():
                    found[layer].note(batch.tokens, batch.counted, counted)
            jax.block_until_ready(sums)  # or batches would queue up in memory
            bar.update(sum(int(batch.counted.sum()) for batch in some))
            done += sum(len(batch.tokens) for batch in some)
            if stage is not None and hosts.from_lead(is_time_to_save):
                started = time.monotonic()
                _move_to_the_lead(sums, found)
                hosts.from_lead(functools.partial(_save_sums, stage, done, sums, found))
                next_save = started + max(_SAVE_SECONDS, _WORK_PER_SAVE * (time.monotonic() - started))
    _move_to_the_lead(sums, found)
    return sums, found


def _first_sums(reader: Reader, layers: Sequence[int], rows: Rows, stage: Stage | None) -> tuple[int, Summed]:
    """How many rows have been read already, and the sums to go on from. All hosts get the lead's units and limits."""
    summed: Summed = ({}, {})

    def start() -> tuple[int, dict[int, tuple[regression_units.Units, np.ndarray]]]:
        nonlocal summed
        done, summed = _saved_sums(stage, layers) or (0, _start_sums(reader, layers, rows))
        return done, {layer: (summed[0][layer].units, summed[1][layer].limits) for layer in layers}

    done, by_layer = hosts.from_lead(start)
    return done, summed if hosts.is_lead() else _empty(reader, by_layer)


def _move_to_the_lead(sums: dict[int, Sums], found: dict[int, Outliers]) -> None:
    """One band at a time, the lead adds the other hosts' sums to its own, and they start again from zero."""
    if hosts.host_count() == 1:
        return
    for one in sums.values():
        for name in sorted(one.bands):
            for part in hosts.to_lead(None if hosts.is_lead() else np.asarray(one.bands[name])):
                assert part is not None
                one.bands[name] += part
            if not hosts.is_lead():
                one.bands[name] = jnp.zeros_like(one.bands[name])
    for outliers in found.values():
        for counts in hosts.to_lead(None if hosts.is_lead() else outliers.counts):
            outliers.counts[:] += counts
        if not hosts.is_lead():
            outliers.counts[:] = 0


def _start_sums(reader: Reader, layers: Sequence[int], rows: Rows) -> Summed:
    """The units are fitted on the first rows, which hold documents from all over the text."""
    by_layer = {}
    for layer, limits, [x] in reader.first_tokens(rows, layers, ["mlp-in"]):
        # Some repeat in place of the outlying ones, so that one shape compiles for all layers.
        x = np.resize(x, (min(regression_units.TOKENS, int(rows.counted.sum())), x.shape[1]))
        by_layer[layer] = regression_units.fit_units(reader.parts.block(layer).mlp, x), limits
    return _empty(reader, by_layer)


def _empty(reader: Reader, by_layer: dict[int, tuple[regression_units.Units, np.ndarray]]) -> Summed:
    sums = {layer: regression.empty_sums(reader.parts.block(layer).mlp, one) for layer, (one, _) in by_layer.items()}
    return sums, {layer: Outliers.none_yet(limits, reader.vocabulary) for layer, (_, limits) in by_layer.items()}


def _save_sums(stage: Stage, rows: int, sums: dict[int, Sums], found: dict[int, Outliers]) -> None:
    groups = []
    for layer, one in sums.items():
        bands = {f"band-{start}": band for start, band in one.bands.items()}
        groups.append(ArrayGroup(jax.device_get({**vars(one.units), **vars(found[layer]), **bands}), {"layer": layer}))
    stage.save(Checkpoint(rows, groups))
    release_free_memory()


def _saved_sums(stage: Stage | None, layers: Sequence[int]) -> tuple[int, Summed] | None:
    """How many rows an interrupted pass had read, and its sums, if it was over these layers."""

    def read(checkpoint: Checkpoint) -> tuple[int, Summed]:
        sums, found = {}, {}
        for group in checkpoint.groups:
            arrays = dict(group.arrays)
            found[group.facts["layer"]] = Outliers(np.array(arrays.pop("limits")), np.array(arrays.pop("counts")))
            arrays = jax.device_put(arrays)
            its_units = regression_units.Units(
                *(arrays.pop(field.name) for field in dataclasses.fields(regression_units.Units))
            )
            bands = {name.removeprefix("band-"): band for name, band in arrays.items()}
            sums[group.facts["layer"]] = Sums(its_units, bands)
        return checkpoint.step, (sums, found)

    if stage is None or (saved := stage.latest_or_none(read)) is None:
        return None
    rows, (sums, found) = saved
    if not sums.keys() >= set(layers):
        shutil.rmtree(stage.path)
        return None
    _log.info("Resuming the fit from row %d.", rows)
    return rows, ({layer: sums[layer] for layer in layers}, {layer: found[layer] for layer in layers})
