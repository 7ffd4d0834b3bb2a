"""The fit's pass over the text, which leaves each layer's sums. The hosts share its batches."""

import dataclasses
import functools
import itertools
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
from jaxbil.analysis.hosts import Hosts
from jaxbil.analysis.passes import Reader
from jaxbil.analysis.quadratic import regression, units
from jaxbil.analysis.quadratic.regression import Sums
from jaxbil.data.packing import Rows
from jaxbil.resources import release_free_memory
from jaxbil.workspace.stage import ArrayGroup, Checkpoint, Stage

_log = logging.getLogger(__name__)

SIDES = ("mlp-gate", "mlp-up")

_SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 20  # the sums of many layers are large, so saving may take a twentieth of the time


def at_layers(
    reader: Reader, batch: Rows, layers: Sequence[int], points: Sequence[str]
) -> Iterator[tuple[int, list[Array]]]:
    """One pass up to the last of `layers`, which ascend, with each one's values at `points`."""
    stream = reader.embed(batch)
    for layer in layers:
        stream, values = stream.up_to(layer).advance(points)
        yield layer, values


def sum_over_text(
    reader: Reader, layers: Sequence[int], rows: Rows, stage: Stage | None, progress: bool
) -> dict[int, Sums]:
    """The lead's sums hold the whole text, and the other hosts' nothing."""
    hosts = Hosts()
    done, sums = _first_sums(reader, layers, rows, stage, hosts)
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
        while some := list(itertools.islice(batches, hosts.count)):
            for batch in hosts.share(some):
                counted = jnp.asarray(batch.counted)
                for layer, values in at_layers(reader, batch, layers, ("mlp-in", "mlp-raw", *sides)):
                    sums[layer] = regression.add_tokens(sums[layer], counted, *values)
            jax.block_until_ready(sums)  # or batches would queue up in memory
            bar.update(sum(int(batch.counted.sum()) for batch in some))
            done += sum(len(batch.tokens) for batch in some)
            if stage is not None and devices.from_lead(is_time_to_save):
                started = time.monotonic()
                _move_to_the_lead(sums, hosts)
                devices.from_lead(functools.partial(_save_sums, stage, done, sums))
                next_save = started + max(_SAVE_SECONDS, _WORK_PER_SAVE * (time.monotonic() - started))
    _move_to_the_lead(sums, hosts)
    return sums


def _first_sums(
    reader: Reader, layers: Sequence[int], rows: Rows, stage: Stage | None, hosts: Hosts
) -> tuple[int, dict[int, Sums]]:
    """How many rows have been read already, and the sums to go on from. All hosts get the lead's units."""
    sums: dict[int, Sums] = {}

    def start() -> tuple[int, dict[int, units.Units]]:
        done, found = _saved_sums(stage, layers) or (0, _start_sums(reader, layers, rows))
        sums.update(found)
        return done, {layer: one.units for layer, one in found.items()}

    done, by_layer = devices.from_lead(start)
    if not hosts.is_lead:
        sums = {layer: regression.empty_sums(reader.parts.block(layer).mlp, by_layer[layer]) for layer in layers}
    return done, sums


def _move_to_the_lead(sums: dict[int, Sums], hosts: Hosts) -> None:
    """One band at a time, the lead adds the other hosts' sums to its own, and they start again from zero."""
    if hosts.count == 1:
        return
    for one in sums.values():
        for name in sorted(one.bands):
            for part in devices.to_lead(None if hosts.is_lead else np.asarray(one.bands[name])):
                assert part is not None
                one.bands[name] += part
            if not hosts.is_lead:
                one.bands[name] = jnp.zeros_like(one.bands[name])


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
