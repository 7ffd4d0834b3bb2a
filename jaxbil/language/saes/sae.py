"""One sparse autoencoder for every format. Converters fold what they can into its weights."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxbil.errors import InputError
from jaxbil.runtime import devices
from jaxbil.runtime.resources import resolve_budget
from jaxbil.tensor.arrays import as_floats, as_inputs, einsum

SAE_POINTS = ("resid-pre", "attn-out", "resid-mid", "mlp-normed", "mlp-in", "mlp-out", "resid-post")
_THRESHOLDED = ("relu", "jumprelu")
_LAYER_NORM_EPSILON = 1e-5
_LARGE_SHARE = 1 / 8  # of a device's budget, which the SAE shares with its model


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAEConfig:
    """How an SAE selects its latents, and where it belongs.

    Attributes:
        activation: "relu"; "jumprelu", which also needs a value above the threshold; "topk" after a ReLU;
            "signed_topk" with no ReLU; "abs_topk" by magnitude; or "groupmax", the largest in each of k groups.
        center: whether the decoder's bias is subtracted from the input.
        normalize: None, or "constant_norm" or "layer_norm" on each input, undone in the reconstruction.
        bilinear: whether the encoder has twice the rows, whose halves are multiplied.
        passthrough: input coordinates that are added to the reconstruction.
        transcoder: whether it predicts something other than its input.
        point, layer: the hook point that it reads, if its files or their path say. It is one of `SAE_POINTS`, or else
            its library's name for a point that jaxbil lacks. "mlp-normed" is after the norm's scaling, and before
            its gain and bias.
        raw_output: whether it reads, or as a transcoder writes, the output of the MLP or attention module itself,
            before the norm that Gemma applies to it.
        centred: whether it was trained on a model whose writing weights TransformerLens had centred. On a model with
            LayerNorm, it then expects the residual stream, and what is added to it, less its mean over the width.
    """

    activation: str
    k: int | None = None
    center: bool = True
    normalize: str | None = None
    bilinear: bool = False
    passthrough: tuple[int, ...] = ()
    transcoder: bool = False
    point: str | None = None
    layer: int | None = None
    raw_output: bool = False
    centred: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "passthrough", tuple(self.passthrough))


@dataclasses.dataclass(frozen=True)
class Origin:
    """What an export needs to give an SAE back to the library that it came from. It has no part in the function.

    Attributes:
        config: that library's config, as JSON, since a static part of a pytree must be hashable.
        dtypes: each tensor's dtype in the file, as JSON.
        unused: the values of the tensors that only training reads, as JSON.
    """

    library: str
    config: str = "{}"
    dtypes: str = "{}"
    unused: str = "{}"


class SAE(nnx.Module):
    """`sae.encode(x)` gives dense latents in the file's own scale, and `sae(x)` the reconstruction.

    `weights()` has `encoder` [latents, inputs] and `decoder` [latents, outputs], each with its `_bias`, and
    where they apply `threshold` [latents] and `skip` [outputs, inputs].
    """

    def __init__(self, config: SAEConfig, weights: Mapping[str, Any], origin: Origin | None = None) -> None:
        self.config = config
        self.origin = origin
        from_host = all(isinstance(array, np.ndarray) for array in weights.values())
        if from_host and jax.local_device_count() > 1 and is_large(weights):
            weights = {name: devices.split(array) for name, array in weights.items()}
        self.params = nnx.Dict({name: nnx.Param(as_floats(name, array)) for name, array in weights.items()})

    def weights(self) -> dict[str, Array]:
        return {name: param.get_value() for name, param in self.params.items()}

    def encode(self, x: Any) -> Array:
        pre = self._preactivations(x)
        if self.config.activation in _THRESHOLDED:
            return jnp.where(pre <= jnp.maximum(self.weights().get("threshold", 0), 0), 0, pre)
        values, winners = _winners(pre, self.config.activation, self.config.k or 1)
        return jnp.put_along_axis(jnp.zeros_like(pre), winners, values, -1, inplace=False)

    def _preactivations(self, x: Any) -> Array:
        weights = self.weights()
        x = self._normalized(as_inputs(x, weights["encoder"].shape[1]))[0]
        x = x - weights["decoder_bias"] if self.config.center else x
        pre = einsum("...i,li->...l", x, weights["encoder"]) + weights["encoder_bias"]
        return jnp.multiply(*jnp.split(pre, 2, axis=-1)) if self.config.bilinear else pre

    def decode(self, latents: Any) -> Array:
        """The latents' part of the reconstruction: without the skip connection and the passthrough."""
        if self.config.normalize:
            raise InputError(
                f"This SAE applies {self.config.normalize} to each input, so decoding needs it: call sae(x)."
            )
        return self._decoded(latents)

    def __call__(self, x: Any) -> Array:
        weights = self.weights()
        x = as_inputs(x, weights["encoder"].shape[1])
        _, scale, shift = self._normalized(x)
        y = self._decoded(self.encode(x)) * scale + shift
        if "skip" in weights:
            y += einsum("...i,oi->...o", x, weights["skip"])
        through = jnp.array(sorted(set(self.config.passthrough)), int)
        return y.at[..., through].add(x[..., through]) if len(through) else y

    def _decoded(self, latents: Any) -> Array:
        weights = self.weights()
        latents = as_inputs(latents, len(weights["decoder"]))
        return einsum("...l,lo->...o", latents, weights["decoder"]) + weights["decoder_bias"]

    def _normalized(self, x: Array) -> tuple[Array, Any, Any]:
        """The normalised input, and the scale and shift that undo it."""
        if self.config.normalize == "layer_norm":
            mean = x.mean(-1, keepdims=True)
            deviation = _safe_sqrt(x.var(-1, keepdims=True, ddof=1))
            return (x - mean) / (deviation + _LAYER_NORM_EPSILON), deviation, mean
        if self.config.normalize == "constant_norm":
            size = _safe_sqrt(jnp.mean(x**2, -1, keepdims=True))
            size = jnp.where(size > 0, size, 1)
            return x / size, size, 0
        return x, 1, 0


def is_large(weights: Mapping[str, Any], memory_budget: float | None = None) -> bool:
    """Whether an SAE's weights are better split over the devices than copied to each."""
    return devices.whole_bytes(dict(weights)) > _LARGE_SHARE * resolve_budget(memory_budget)


def placed(sae: SAE, shard: bool | None) -> SAE:
    """Split over this host's devices, or on one of them, or with None as it is."""
    if shard is None:
        return sae
    return jax.tree.map(devices.split, sae) if shard else devices.on_one_device(sae)


def within_budget(sae: SAE, memory_budget: float | None) -> SAE:
    return placed(sae, True) if is_large(sae.weights(), memory_budget) else sae


def input_scale(sae: SAE, x: Array) -> Array:
    """[..., 1]: what its encoder multiplies each input by, once that is centred."""
    size = sae._normalized(x)[1] * jnp.ones_like(x[..., :1])
    return 1 / (size + _LAYER_NORM_EPSILON if sae.config.normalize == "layer_norm" else size)


def sparse_codes(sae: SAE, x: Array) -> tuple[Array, Array]:
    """Values and indices, [..., slots], that hold every latent above zero."""
    if sae.config.activation not in _THRESHOLDED:
        return _top_codes(sae, x)
    latents = _dense_codes(sae, x)
    most = int((latents > 0).sum(-1).max())
    return _largest(None, latents, k=min(latents.shape[-1], 1 << most.bit_length()))  # few sizes, so few compilations


_dense_codes = devices.ByRows(SAE.encode, apart=True)


@functools.partial(devices.ByRows, static_argnames=["k"], apart=True)
def _largest(no_weights: None, latents: Array, k: int) -> tuple[Array, Array]:
    return jax.lax.top_k(latents, k)


@functools.partial(devices.ByRows, apart=True)
def _top_codes(sae: SAE, x: Array) -> tuple[Array, Array]:
    return _winners(sae._preactivations(x), sae.config.activation, sae.config.k or 1)


def _winners(pre: Array, activation: str, k: int) -> tuple[Array, Array]:
    if activation in ("topk", "groupmax"):
        pre = jax.nn.relu(pre)
    if activation == "groupmax":
        size = pre.shape[-1] // k
        winners = pre.reshape(*pre.shape[:-1], k, size).argmax(-1) + size * jnp.arange(k)
    else:
        winners = jax.lax.top_k(jnp.abs(pre) if activation == "abs_topk" else pre, k)[1]
    return jnp.take_along_axis(pre, winners, -1), winners


def _safe_sqrt(square: Array) -> Array:
    """The square root, with a gradient of zero at zero, where `sqrt` would spread NaN."""
    zero = square == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))
