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

from jaxbil.errors import DataError, InputError
from jaxbil.language import memory
from jaxbil.language.memory import FLOAT_BYTES, Need
from jaxbil.language.model.parts import Feedforward
from jaxbil.language.model.stream import Parts
from jaxbil.language.model.transformer import Transformer, parts_of, why_not_quadratic
from jaxbil.language.outliers import Outliers
from jaxbil.language.passes import ForwardPass
from jaxbil.language.quadratic import regression
from jaxbil.language.quadratic.approximation import Approximation
from jaxbil.language.quadratic.regression import Sums
from jaxbil.language.text.documents import FEWEST_DOCUMENTS, TextSample
from jaxbil.language.text.tokens import Rows
from jaxbil.runtime import backends, devices, hosts
from jaxbil.runtime.resources import release_free_memory
from jaxbil.storage.stage import ArrayGroup, Checkpoint, Stage

_log = logging.getLogger(__name__)

# Tokens for each number that is fitted for an output.
FEWEST_PER_UNKNOWN = 2
USUAL_PER_UNKNOWN = 32

SIDES = ("mlp-gate", "mlp-up")

_SAVE_SECONDS = 30.0
_WORK_PER_SAVE = 20  # the sums of many layers are large, so saving may take a twentieth of the time


Summed = tuple[dict[int, Sums], dict[int, Outliers]]  # each by layer


def usual_tokens(mlp: Feedforward) -> int:
    return USUAL_PER_UNKNOWN * regression.unknowns(mlp)


def require_tokens(mlp: Feedforward, tokens: int, remedy: str) -> None:
    unknowns = regression.unknowns(mlp)
    if tokens < FEWEST_PER_UNKNOWN * unknowns:
        raise DataError(
            f"Too little text for the fit: it would get {tokens:,} tokens to find {unknowns:,} coefficients for each "
            f"output. It needs at least {FEWEST_PER_UNKNOWN * unknowns:,}, and does best with {usual_tokens(mlp):,}. "
            f"{remedy}"
        )


def check_fit(
    lm: Transformer, layers: Sequence[int], sample: TextSample, remedy: str, memory_budget: float | None = None
) -> None:
    """Refuse, before any long work, a fit that has too few tokens or does not fit in memory."""
    mlps = [parts_of(lm).block(layer).mlp for layer in layers]
    sample.census.require(FEWEST_DOCUMENTS, "The text for the fit")
    cut = f"Each document is read up to {sample.context} tokens. {sample.census.left_out()}"
    require_tokens(mlps[0], sample.tokens, cut + remedy)
    for layer, mlp in zip(layers, mlps, strict=True):
        if mlp.is_quadratic and (cause := why_not_quadratic(lm, layer)):
            raise InputError(f"{cause}, which a bilinear MLP's own form would miss. Fit the model without that edit.")
        for edit in parts_of(lm).edits[layer]:
            if edit.point in SIDES:
                raise InputError(
                    f"Layer {layer} has an edit of {edit.point}, which a form of its weights would miss. "
                    "Fit the model without that edit."
                )
    needs = fit_needs(parts_of(lm), len(layers), sample.context)
    memory.require_fit_in_memory(
        f"Fitting {len(layers)} of these layers at once", needs, memory_budget, "Choose fewer layers"
    )


def fit_needs(parts: Parts, layers: int, context: int) -> list[Need]:
    """For that many layers at once."""
    mlp = parts.block(0).mlp
    sums = regression.sums_bytes(mlp)
    unknowns = regression.unknowns(mlp)
    width = parts.layout.embedding.tokens.shape[1]
    fit = FLOAT_BYTES * (3 * mlp.down.weight.size + 2 * width**2)
    tokens = max(context, backends.current().batch_tokens)
    summing = 2 * sums + 6 * FLOAT_BYTES * tokens * (unknowns + width)
    return [
        memory.of_weights("the model", parts.weights),
        Need("the sums", layers * sums, 3 * layers * sums),  # with the copies that saving makes
        Need("the fits", layers * fit, layers * fit),
        Need(memory.WORKING_MEMORY, max(summing, memory.model_working_bytes(parts, tokens, context))),
        Need("solving", host=32 * unknowns**2),
    ]


def fit_layers(
    lm: Transformer,
    layers: Sequence[int],
    sample: TextSample,
    stage: Stage | None = None,
    progress: bool = True,
    forward: ForwardPass | None = None,
) -> dict[int, Approximation]:
    """With a `stage`, the pass resumes, and the layers that it holds already are not fitted again.

    Several hosts call this together, and all get the fits. Only the lead reads and writes the stage.
    """

    def saved_fit(layer: int) -> Approximation | None:
        saved = None if stage is None else layer_stage(stage, layer).latest_record(Approximation)
        return None if saved is None else saved[1]

    def solve(layer: int, sums: Sums, outliers: Outliers) -> Approximation:
        mlp = parts_of(lm).block(layer).mlp
        approximation = regression.solve(mlp, sums, lm.interaction(layer) if mlp.is_quadratic else None)
        approximation = dataclasses.replace(approximation, outliers=outliers)
        if stage is not None:
            layer_stage(stage, layer).save_record(approximation)
        return approximation

    fitted = {}
    for layer in layers:
        if (saved := hosts.from_lead(functools.partial(saved_fit, layer))) is not None:
            fitted[layer] = saved
    if fitted:
        _log.info("Reusing the fit of layer%s %s.", "s" * (len(fitted) > 1), ", ".join(map(str, fitted)))
    if missing := sorted(set(layers) - set(fitted)):
        mlp = parts_of(lm).block(missing[0]).mlp
        is_short = sample.tokens < usual_tokens(mlp) / 4 and not mlp.is_quadratic  # down to there, little is lost
        shortfall = f" The fit does best with {usual_tokens(mlp):,}." if is_short else ""
        doing = "The MLP's own form is exact. Fitting its linear baseline" if mlp.is_quadratic else "Fitting"
        _log.info("%s on %s tokens.%s", doing, f"{sample.tokens:,}", shortfall)
        sums_stage = None if stage is None else stage / "sums"
        sums, found = sum_over_text(forward or ForwardPass(lm), missing, sample.rows(), sums_stage, progress)
        for layer in tqdm(missing, "Solving", unit="layer", delay=2, disable=not progress):
            fitted[layer] = hosts.from_lead(functools.partial(solve, layer, sums.pop(layer), found[layer]))
        if sums_stage is not None and hosts.is_lead():
            shutil.rmtree(sums_stage.path, ignore_errors=True)
    return {layer: jax.device_put(fitted[layer]) for layer in layers}


def layer_stage(stage: Stage, layer: int) -> Stage:
    return stage / f"layer-{layer}"


def sum_over_text(
    forward: ForwardPass, layers: Sequence[int], rows: Rows, stage: Stage | None, progress: bool
) -> Summed:
    """The lead's sums hold the whole text, and the other hosts' nothing."""
    done, (sums, found) = _first_sums(forward, layers, rows, stage)
    limits = {layer: one.limits for layer, one in found.items()}
    sums = devices.place(sums, devices.WHOLE)
    mlp = forward.parts.block(layers[0]).mlp
    sides = () if mlp.is_quadratic else SIDES[: 1 + mlp.gated]
    next_save = time.monotonic() + _SAVE_SECONDS

    def is_time_to_save() -> bool:
        return time.monotonic() >= next_save

    left = Rows(*(array[done:] for array in rows))
    total = int(rows.counted.sum())
    initial = total - int(left.counted.sum())
    batches = forward.batches(left)
    with tqdm(desc="Fitting", total=total, initial=initial, unit="token", delay=2, disable=not progress) as bar:
        while some := list(itertools.islice(batches, hosts.host_count())):
            for batch in hosts.own_share(some):
                masks = {}
                for layer, counted, values in forward.counted_at(batch, limits, ("mlp-in", "mlp-raw", *sides)):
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


def _first_sums(forward: ForwardPass, layers: Sequence[int], rows: Rows, stage: Stage | None) -> tuple[int, Summed]:
    """How many rows have been read already, and the sums to go on from. All hosts get the lead's units and limits."""
    summed: Summed = ({}, {})

    def start() -> tuple[int, dict[int, tuple[regression.Units, np.ndarray]]]:
        nonlocal summed
        done, summed = _saved_sums(stage, layers) or (0, _start_sums(forward, layers, rows))
        return done, {layer: (summed[0][layer].units, summed[1][layer].limits) for layer in layers}

    done, by_layer = hosts.from_lead(start)
    return done, summed if hosts.is_lead() else _empty(forward, by_layer)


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


def _start_sums(forward: ForwardPass, layers: Sequence[int], rows: Rows) -> Summed:
    """The units are fitted on the first rows, which hold documents from all over the text."""
    by_layer = {}
    for layer, limits, [x] in forward.first_tokens(rows, layers, ["mlp-in"]):
        # Some repeat in place of the outlying ones, so that one shape compiles for all layers.
        x = np.resize(x, (min(regression.TOKENS, int(rows.counted.sum())), x.shape[1]))
        by_layer[layer] = regression.fit_units(forward.parts.block(layer).mlp, x), limits
    return _empty(forward, by_layer)


def _empty(forward: ForwardPass, by_layer: dict[int, tuple[regression.Units, np.ndarray]]) -> Summed:
    sums = {layer: regression.empty_sums(forward.parts.block(layer).mlp, one) for layer, (one, _) in by_layer.items()}
    return sums, {layer: Outliers.none_yet(limits, forward.vocabulary) for layer, (_, limits) in by_layer.items()}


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
            its_units = regression.Units(*(arrays.pop(field.name) for field in dataclasses.fields(regression.Units)))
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
