"""Which tokens count, in fits, scores, SAE training, contexts and edits.

A model parks attention on a few tokens, and gives them activations tens or hundreds of times the usual size. They would
rule every sum of squares. A document's first token is nearly always one, and `Rows.counted` leaves it out by its
place. The others, the *outlying* tokens, may stand anywhere, and are found here by their size at the layer.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxbil.language.model.block import Edit
from jaxbil.language.model.parts import Norm, part

_log = logging.getLogger(__name__)

SIZED_POINTS = ("resid-pre", "mlp-raw", "mlp-out")  # whose lengths are a token's sizes
TOKENS = 4096  # from which the limits are set
TIMES_THE_MEDIAN = 4  # the ordinary tokens of SmolLM2, Pythia and GPT-2 reach about 3

NO_LIMITS = np.full(len(SIZED_POINTS), np.inf, np.float32)

_FENCE = 3  # interquartile ranges past the upper quartile, which Tukey calls "far out"


@jax.jit
def sizes_of(stream: Array, raw: Array, out: Array) -> Array:
    """[..., points], from the values at the `SIZED_POINTS`."""
    return jnp.stack([jnp.linalg.norm(value, axis=-1) for value in (stream, raw, out)], -1)


def limits_for(sizes: np.ndarray, after_mlp: Norm | None) -> np.ndarray:
    """[points]: the largest sizes that count, from those of some tokens. `after_mlp` is None outside a model.

    Where sizes vary widely anyway, a limit moves out to Tukey's fence of their logarithms. Nor is an output outlying
    while it is shorter than the usual stream, or an MLP that is mostly silent would lose the tokens that it acts on.
    Outside a model there is no stream to tell that by, so the fence stands on the upper half's spread.
    """
    if not len(sizes):
        return NO_LIMITS
    quantiles = [0.5, 0.5, 0.9] if after_mlp is None else [0.25, 0.5, 0.75]
    low, median, high = np.quantile(sizes.astype(np.float64), quantiles, axis=0)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        limits = np.maximum(TIMES_THE_MEDIAN * median, np.where(low > 0, high * (high / low) ** _FENCE, np.inf))
        if after_mlp is not None:
            written = slice(1 if after_mlp.kind == "none" else 2, None)
            limits[written] = np.maximum(limits[written], median[0])
        return limits.astype(np.float32)


def counted_within(limits: np.ndarray | Array, sizes: Any, counted: Any) -> Any:
    """The `counted` tokens that are not outlying. NaN is not, so that it is still refused where it is found."""
    return counted & ~(sizes > limits).any(-1)


def log_left_out(outlying: int, tokens: int) -> None:
    """For a call from Python, which has no page to say so."""
    if outlying:
        _log.warning("Left out %s of %s tokens for their huge activations.", f"{outlying:,}", f"{tokens:,}")


@part
class Outliers:
    """A layer's `limits`, and by token of the vocabulary the `counts` of those that have passed them."""

    limits: np.ndarray
    counts: np.ndarray

    @classmethod
    def none_yet(cls, limits: np.ndarray, vocabulary: int) -> "Outliers":
        return cls(limits, np.zeros(vocabulary, np.int64))

    def note(self, tokens: np.ndarray, before: np.ndarray, after: Any) -> None:
        """The tokens that counted `before` the limits were applied, and no longer `after`."""
        np.add.at(self.counts, tokens[before & ~np.asarray(after)], 1)

    def merge(self, later: "Outliers") -> None:
        self.counts[:] += later.counts

    def table(self) -> pd.DataFrame:
        """Each `token` that was found, with its `count`, the commonest first."""
        counts = np.asarray(self.counts, np.int64)
        table = pd.DataFrame({"token": np.flatnonzero(counts), "count": counts[counts > 0]})
        return table.sort_values("count", ascending=False, kind="stable", ignore_index=True)


Change = Callable[[Array, Mapping[str, Array]], Array]


@part
class _WithinLimits:
    """Which tokens count, as a hook at or after `mlp-raw` sees them."""

    limits: Array
    after_mlp: Norm

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        raw = earlier.get("mlp-raw", value)
        return counted_within(self.limits, sizes_of(earlier["resid-pre"], raw, self.after_mlp(raw)), True)


@part
class _Only:
    """A `change` of the tokens that `where` chooses: a mask of [rows, positions], or a function that gives one."""

    change: Change
    where: Any

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        chosen = self.where(value, earlier) if callable(self.where) else self.where
        return jnp.where(chosen[..., None], self.change(value, earlier), value)


def sparing_outliers(point: str, change: Change, limits: np.ndarray, after_mlp: Norm) -> Edit:
    """An edit of the MLP's output on the tokens that count, whatever text it meets."""
    return edit_of_tokens(point, change, _WithinLimits(jnp.asarray(limits), after_mlp))


def edit_of_tokens(point: str, change: Change, where: Any) -> Edit:
    return Edit(point, _Only(change, where), first_token=False)
