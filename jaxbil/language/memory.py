"""Whether a job's arrays fit, each in the memory in which it lives. docs/scale.md lists them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxbil.errors import InputError
from jaxbil.language.model.stream import Parts
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.runtime import backends, devices
from jaxbil.runtime.resources import format_bytes, require_memory, resolve_budget

FLOAT_BYTES = 4
WORKING_MEMORY = "one batch's working memory"  # the same whatever is asked for, and on any number of devices


class Need(NamedTuple):
    """The bytes of `what` on the fullest device, and those on each host."""

    what: str
    device: int = 0
    host: int = 0


def of_weights(what: str, weights: Any) -> Need:
    """JAX keeps a copy on the host once they have been read there, as they are for their fingerprint."""
    return Need(what, devices.bytes_per_device(weights), devices.whole_bytes(weights))


def gathered_bytes(weights: Any) -> int:
    """What a program adds to split weights: the gathered arrays, and the same again in float32."""
    leaves = [leaf for leaf in jax.tree.leaves(weights) if devices.is_split(leaf)]
    return sum(leaf.size * (FLOAT_BYTES + leaf.dtype.itemsize * (leaf.dtype != "float32")) for leaf in leaves)


def model_working_bytes(parts: Parts, tokens: int, context: int) -> int:
    """An upper estimate for a layer on that many `tokens` a device, or for the logits."""
    block = parts.block(0)
    width, hidden = sorted(block.mlp.down.weight.shape)
    layer = tokens * (4 * hidden + 8 * width + 2 * block.attention.heads * context)
    logits = 4 * max(LOGIT_BATCH_TOKENS, context) * max(parts.head.unembedding.weight.shape)
    return max(FLOAT_BYTES * layer + gathered_bytes(block), FLOAT_BYTES * logits + gathered_bytes(parts.head))


def require_fit_in_memory(job: str, needs: Sequence[Need], memory_budget: float | None, remedy: str) -> None:
    """Without a budget, only what exceeds a whole device is refused."""
    is_host = backends.current().is_host
    limit = devices.device_memory() if memory_budget is None else resolve_budget(memory_budget)
    on_a_device = sum(need.device for need in needs)
    if on_a_device > limit and not (is_host and memory_budget is None):
        largest = max(needs, key=lambda need: need.device)
        source = "which has" if memory_budget is None else "where the memory budget is"
        remedies = [] if largest.what == WORKING_MEMORY else [remedy.lower(), "use more devices"]
        if memory_budget is not None:
            remedies.append(f"raise --memory-budget to {math.ceil(on_a_device / 1e6)}MB")
        advice = ", or ".join(remedies or ["use devices with more memory"])
        raise InputError(
            f"{job} takes {format_bytes(on_a_device)} on a device, {source} {format_bytes(limit)}. The largest part is "
            f"{largest.what}, with {format_bytes(largest.device)}. {advice[0].upper()}{advice[1:]}."
        )
    # A CPU's arrays are the host's own, and need no second copy there.
    shared = jax.local_device_count() if is_host else 0
    require_memory(sum(max(need.host, shared * need.device) for need in needs), job, f"{remedy}.")
