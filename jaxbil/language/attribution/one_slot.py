"""What patching each unit would move, estimated for all units from one gradient.

The estimate is the gradient of a prompt's answer by the unit's output, times the change that the slot makes there.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.language.attribution.recording import Contribution, Recording
from jaxbil.language.attribution.units import KINDS, Layer, Site, Sublayer, known, last
from jaxbil.language.model.parts import Norm


def contributions(recording: Recording) -> dict[Site, Contribution]:
    """For templates of one slot, whose first prompt takes each unit's output from the second."""
    found = _estimates(recording, prompts=1)
    return {site: Contribution(np.asarray(amounts)[0, 0], np.asarray(gradient)[0]) for site, amounts, gradient in found}


def of_each_slot(recording: Recording) -> dict[Site, np.ndarray]:
    """[slots, prompts, units], summed over the templates: for two slots, each taken alone, from each of the prompts."""
    real = len(recording.batch.members)
    return {site: np.asarray(amounts)[:, :, :real].sum((2, 3)) for site, amounts, _ in _estimates(recording, prompts=4)}


def _estimates(recording: Recording, prompts: int) -> Iterator[tuple[Site, Array, Array]]:
    """Site by site, for the first `prompts`: [slots, prompts, templates, columns, units], and the gradient."""
    by_normed = recording.readout.gradients(np.asarray(recording.normed)[:prompts])
    by_stream = _back_from_the_end(recording.final_norm, recording.final, by_normed, columns=recording.batch.after_any)
    for number in reversed(range(len(recording.layers))):
        by_stream, amounts, gradients = estimated_back(recording.layers[number], by_stream)
        yield from zip((Site(kind, number) for kind in KINDS), amounts, gradients, strict=True)


@jax.jit(static_argnames="columns")
def _back_from_the_end(norm: Norm, final: Array, by_normed: Array, *, columns: int) -> Array:
    [by_final] = jax.vjp(norm, final[: len(by_normed)])[1](by_normed)
    return jnp.pad(by_final[..., None, :], [(0, 0)] * 3 + [(columns - 1, 0), (0, 0)])


@jax.jit
def estimated_back(layer: Layer, by_later: Array) -> tuple[Array, list[Array], list[Array]]:
    prompts, columns = len(by_later), by_later.shape[-2]
    outputs = [sublayer.units(last(sublayer.trace.input, columns)) for sublayer in layer.sublayers]
    first = layer.mapped(lambda sublayer: sublayer.of_prompts(slice(prompts)))

    def advanced(x: Array, added: list[Array]) -> Array:
        def write(index: int, sublayer: Sublayer, x: Array) -> Array:
            live, real_raw = last((sublayer.trace.input, sublayer.trace.raw), columns)
            raw = sublayer.output(sublayer.units(known(sublayer.read(x), live)) + added[index])
            return raw if real_raw is None else sublayer.after(known(raw, real_raw))

        return first.advance(x, write)

    entering = last(first.sublayers[0].trace.input.x, columns)
    by_stream, gradients = jax.vjp(advanced, entering, [jnp.zeros_like(z[:prompts]) for z in outputs])[1](by_later)

    def amounts(sublayer: Sublayer, output: Array, gradient: Array) -> Array:
        slots = range(len(output).bit_length() - 1)
        changes = jnp.stack([output[np.arange(prompts) ^ (1 << slot)] - output[:prompts] for slot in slots])
        return sublayer.by_unit(gradient * changes)[:, :, 0]

    return by_stream, list(map(amounts, layer.sublayers, outputs, gradients)), gradients
