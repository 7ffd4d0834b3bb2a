"""How long a run will take: its floating-point operations, at the speed of one timed product."""

import dataclasses
import logging
import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxbil.language.circuits import ablation
from jaxbil.language.circuits.config import CircuitsConfig
from jaxbil.language.circuits.positions import ALL, LIKELY, LIKELY_SHARE
from jaxbil.language.circuits.preparation import Inputs
from jaxbil.language.circuits.views import STEPS
from jaxbil.language.model.transformer import parts_of
from jaxbil.language.quadratic.errors import UNEXPLAINED_TOKENS
from jaxbil.language.quadratic.fit import text_of
from jaxbil.report.page import counted
from jaxbil.runtime import backends
from jaxbil.tensor import decomposition
from jaxbil.tensor.arrays import einsum

_log = logging.getLogger(__name__)

_WORTH_SAYING = 30  # seconds
_FIRST_GUESS = 3e10  # operations a second, which any machine has
_EFFICIENCY = 0.55  # of a whole run, with its padding, attention and compiling, against the timed product
_POSITIONS_FOR_PRECISION = 10  # times 1 / precision², as the shares of tokens have needed


def announce(config: CircuitsConfig, inputs: Inputs, hosts: int, is_resumed: bool) -> None:
    text, context = inputs.text, inputs.training.context
    exploring = config.explore * inputs.sides.features * backends.CPU.eigh_cost(inputs.lm.config.d_model)  # on the host
    if operations(config, inputs, text.documents * context) + exploring < _WORTH_SAYING * _FIRST_GUESS:
        return
    tokens = text.documents * text.mean_length(inputs.lm.tokenizer, context)
    device_speed = _speed()
    speed = _EFFICIENCY * device_speed * jax.local_device_count() * hosts
    host_speed = _EFFICIENCY * (device_speed if backends.current().is_host else _host_speed()) * hosts
    on_devices, on_hosts = operations(config, inputs, tokens) / speed, exploring / host_speed
    if on_devices + on_hosts < _WORTH_SAYING:
        return
    resumed = ", less what the folder holds already" * is_resumed
    message = f"This should take about {_span(on_devices + on_hosts)}{resumed}. That is a rough estimate."
    at_rank_two = operations(config, dataclasses.replace(inputs, ranks=(2,)), tokens) / speed
    for option, saved in (("--ranks 2", on_devices - at_rank_two), ("--no-explore", on_hosts)):
        if saved >= _WORTH_SAYING:
            message += f" A run with {option} would save about {_span(saved)}."
    _log.info(message)


def _span(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return counted(minutes, "minute") if minutes < 120 else counted(round(minutes / 60), "hour")


def operations(config: CircuitsConfig, inputs: Inputs, tokens: float) -> float:
    """Those of the devices, if the text to analyse has that many `tokens`."""
    lm, plan, features = inputs.lm, inputs.training, inputs.sides.features
    parts = parts_of(lm)
    width = lm.config.d_model
    hidden = parts.block(inputs.layer).mlp.down.weight.size // width
    layer = 2 * sum(leaf.size for leaf in jax.tree.leaves(parts.block(inputs.layer)))
    below = (inputs.layer + 1) * layer
    above = (lm.config.n_layer - inputs.layer) * layer + 2 * parts.head.unembedding.weight.size

    work = 0.0
    if plan.for_fit is not None:
        work += plan.for_fit.tokens * (below + (hidden + 2 * width) ** 2)
    elif plan.stored is not None:
        work += text_of(plan.stored).kept_tokens.size * below
    if plan.for_saes is not None:
        work += plan.for_saes.tokens * (below + 16 * config.sae_epochs * width * features)
    if plan.has_fit:
        work += UNEXPLAINED_TOKENS * layer + 4 * inputs.text.kl_tokens * above

    kind = inputs.positions.kind
    if config.has_directions and config.precision:
        share = {ALL: 1, LIKELY: LIKELY_SHARE}.get(kind, inputs.text.documents / tokens)
        tokens = min(tokens, max(UNEXPLAINED_TOKENS / 2, _POSITIONS_FOR_PRECISION / config.precision**2 / share))
    work += tokens * (below + above * (kind == LIKELY) + 4 * width * features)

    # The solvers' costs already allow for their efficiency.
    work += _EFFICIENCY * decomposition.cost(features, hidden, width, inputs.ranks[-1], inputs.memory_budget)
    matrix = 2 * hidden * width**2
    work += features * config.explore * matrix
    if config.has_directions:
        work += features * 2 * (matrix + backends.current().eigh_cost(width))
        work += features * (64 * STEPS + 32 * inputs.ranks[-1]) * 64 * width**2
    elif plan.has_fit:
        work += features * 2 * (inputs.ranks[-1] + len(inputs.ranks)) * 32 * width**2
    edits = 1 + (1 + ablation.CONTROLS) * (1 + plan.has_fit)
    edited = ablation.most_tokens(is_dense=config.has_directions, has_fit=plan.has_fit)
    return work + min(config.ablations, features) * min(edited, tokens) * edits * above


def _speed() -> float:
    """One device's operations a second."""
    matrix = jnp.ones((4 * backends.current().matmul_columns,) * 2)
    return _timed(lambda: einsum("ij,kj->ik", matrix, matrix).block_until_ready(), len(matrix))


def _host_speed() -> float:
    matrix = np.ones((4 * backends.CPU.matmul_columns,) * 2, np.float32)
    return _timed(lambda: matrix @ matrix, len(matrix))


def _timed(multiply: Callable[[], object], size: int) -> float:
    times = timeit.repeat(multiply, number=1, repeat=4)  # of which the first compiles
    return 2 * size**3 / statistics.median(times[1:])
