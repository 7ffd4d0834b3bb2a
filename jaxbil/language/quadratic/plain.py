"""An MLP given as plain weights, and its fit on activations, for models that run elsewhere."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError, suggest
from jaxbil.language import outliers
from jaxbil.language.model.parts import Feedforward, Linear
from jaxbil.language.model.transformer import exact_form
from jaxbil.language.quadratic import regression
from jaxbil.language.quadratic.approximation import Approximation, ErrorSums
from jaxbil.language.quadratic.fitting import require_tokens
from jaxbil.tensor.activations import ACTIVATIONS
from jaxbil.tensor.arrays import as_floats, as_inputs

_BATCH_TOKENS = 1024
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly around a circle
_REMEDY = "Give more rows of activations."


class MLP:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.

    Each matrix is [outputs, inputs], as in PyTorch's `Linear`. `activation` is "silu", "gelu", "gelu_tanh", "relu"
    or "identity".

    >>> MLP(up=[[1.0], [-1.0]], down=[[1.0, 1.0]], activation="relu")([-3.0]).tolist()
    [3.0]
    """

    def __init__(
        self,
        *,
        up: Any,
        down: Any,
        activation: str,
        gate: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        gate_bias: Any = None,
    ) -> None:
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise InputError(f"Unknown activation {activation!r}. {suggest(activation, ACTIVATIONS)}")
        if gate is None and gate_bias is not None:
            raise InputError("gate_bias was given without a gate. An MLP with one projection calls it up.")
        projections = [_linear("up", up, up_bias, hidden=None, inputs=None)]
        hidden, self.n_inputs = projections[0].weight.shape
        if gate is not None:
            projections.insert(0, _linear("gate", gate, gate_bias, hidden=hidden, inputs=self.n_inputs))
        last = _linear("down", down, down_bias, outputs=None, hidden=hidden)
        self._parts = Feedforward(tuple(projections), last, activation, gated=gate is not None)

    def __call__(self, x: Any) -> Array:
        return self._parts(as_inputs(x, self.n_inputs))


def _linear(name: str, weight: Any, bias: Any, **axes: int | None) -> Linear:
    weight = as_floats(name, weight, **axes)
    return Linear(
        weight, jnp.zeros_like(weight[:, 0]) if bias is None else as_floats(f"{name}_bias", bias, rows=len(weight))
    )


def fit_activations(mlp: MLP, activations: Any) -> tuple[Approximation, int]:
    """The fit, and the number of its tokens. The activations are read once."""
    parts = mlp._parts
    batches = _batches(mlp, activations)
    first = list(itertools.islice(batches, regression.TOKENS // _BATCH_TOKENS))
    if not first:
        require_tokens(parts, 0, _REMEDY)
    rows = np.concatenate([x[counted] for x, counted in first])
    sizes = np.concatenate([np.asarray(_forward(parts, x)[0])[counted] for x, counted in first])
    limits = outliers.limits_for(sizes, None)
    usual = rows[outliers.counted_within(limits, sizes, True)]
    sums = regression.empty_sums(parts, regression.fit_units(parts, usual))
    tokens = kept = 0
    for x, given in itertools.chain(first, batches):
        its_sizes, y, *sides = _forward(parts, x)
        counted = outliers.counted_within(limits, its_sizes, given)
        sums = jax.block_until_ready(regression.add_tokens(sums, counted, jnp.asarray(x), y, *sides))
        kept += int(counted.sum())
        tokens += int(given.sum())
    outliers.log_left_out(tokens - kept, tokens)
    require_tokens(parts, kept, _REMEDY)
    found = outliers.Outliers(limits, np.array([tokens - kept]))  # rows of activations name no tokens
    approximation = regression.solve(parts, sums, exact_form(parts) if parts.is_quadratic else None)
    return dataclasses.replace(approximation, outliers=found), tokens


def unexplained_on(mlp: MLP, approximation: Approximation, activations: Any) -> dict[str, float]:
    sums = ErrorSums(approximation)
    rows = 0
    for x, given in _batches(mlp, activations):
        sizes, y, *_ = _forward(mlp._parts, x)
        sums.add(jnp.asarray(x), y, outliers.counted_within(approximation.limits, sizes, given))
        rows += int(given.sum())
    if sums.tokens < 2:
        raise InputError(f"An error needs at least two tokens; got {sums.tokens}. {_REMEDY}")
    outliers.log_left_out(rows - sums.tokens, rows)
    return {**sums.unexplained(), "tokens": sums.tokens}


@jax.jit
def _forward(mlp: Feedforward, x: Array) -> tuple[Any, ...]:
    """The tokens' sizes, with the input in the stream's place; the output; and the preactivations that a fit needs."""
    sides = mlp.preactivations(x)
    y = mlp.down(mlp.hidden(*sides))
    return outliers.sizes_of(x, y, y), y, *(() if mlp.is_quadratic else sides)


def _batches(mlp: MLP, activations: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of one size, so that one shape compiles, and which of them are no padding."""
    waiting = np.zeros((0, mlp.n_inputs), np.float32)
    for rows in _pieces(mlp, activations):
        waiting = np.concatenate([waiting, rows])
        if len(waiting) >= _BATCH_TOKENS:
            yield waiting[:_BATCH_TOKENS], np.ones(_BATCH_TOKENS, bool)
            waiting = waiting[_BATCH_TOKENS:]
    if len(waiting):
        yield np.pad(waiting, ((0, _BATCH_TOKENS - len(waiting)), (0, 0))), np.arange(_BATCH_TOKENS) < len(waiting)


def _pieces(mlp: MLP, activations: Any) -> Iterator[np.ndarray]:
    """At most a batch each. The first pieces of an array, on which the units are fitted, come from all over it."""
    if isinstance(activations, str) or not isinstance(activations, Iterable):
        raise InputError(
            f"activations must be an array of [..., {mlp.n_inputs}], or an iterable of such arrays; "
            f"got {type(activations).__name__}."
        )
    arrays: Iterable[Any] = [activations] if hasattr(activations, "shape") else activations
    for array in arrays:
        if np.shape(array)[-1:] != (mlp.n_inputs,):
            raise InputError(
                f"activations must be the MLP's inputs, [..., {mlp.n_inputs}]; got {list(np.shape(array))}."
            )
        rows = np.atleast_2d(array)  # not flattened, which would copy the whole of a sliced memory map
        for tokens in _scattered(math.prod(rows.shape[:-1])):
            piece = np.asarray(as_floats("activations", rows[np.unravel_index(tokens, rows.shape[:-1])]))
            if not np.isfinite(piece).all():
                raise InputError("The activations hold NaN or infinity. Leave those tokens out.")
            yield piece


def _scattered(count: int) -> Iterator[np.ndarray]:
    """Each number below `count` once, in batches.

    The step shares no factor with the count, and so none with the texts' length. A step that did would meet the same
    few positions of every text.
    """
    step = next(step for step in itertools.count(round(_GOLDEN * count)) if math.gcd(step, count) == 1)
    for start in range(0, count, _BATCH_TOKENS):
        yield np.sort((start * step % count + step * np.arange(min(_BATCH_TOKENS, count - start))) % count)
