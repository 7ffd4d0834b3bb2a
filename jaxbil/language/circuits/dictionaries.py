"""SAEs and transcoders, each checked against one layer and given its hook points there, and their active features."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError, suggest
from jaxbil.language.model.block import Block
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE, SAEConfig, input_scale, sparse_codes
from jaxbil.runtime import backends, devices
from jaxbil.storage.identity import fingerprint
from jaxbil.tensor.arrays import einsum
from jaxbil.tensor.factors import finite_matrix

# A batch's activations by hook point, each [tokens, width].
Reading = Mapping[str, Array]

_AFTER_THE_NORM = ("mlp-in", "mlp-normed")


class Active(NamedTuple):
    """Pairs of a feature and a token on which it is active, by feature and then by place in the flattened batch."""

    feature: np.ndarray
    token: np.ndarray
    value: np.ndarray

    @classmethod
    def empty(cls) -> "Active":
        return cls(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, np.float32))

    def only(self, wanted: np.ndarray) -> "Active":
        return Active(*(column[wanted] for column in self))


def active(sae: SAE, x: Array, counted: np.ndarray) -> Active:
    """The latents above zero, on the `counted` tokens."""
    values, features = jax.device_get(sparse_codes(sae, x))
    counted = counted.reshape(-1, 1)
    _require_finite(values[counted[:, 0]])
    token, slot = np.nonzero((values > 0) & counted)
    order = np.argsort(features[token, slot], kind="stable")
    return Active(features[token, slot], token, values[token, slot]).only(order)


def everywhere(values: np.ndarray, counted: np.ndarray) -> Active:
    """Each column of `values` [tokens, features] on every counted token."""
    tokens = np.flatnonzero(counted)
    features = values.shape[1]
    _require_finite(values[tokens])
    return Active(np.arange(features).repeat(len(tokens)), np.tile(tokens, features), values[tokens].T.ravel())


def numbers_a_call() -> int:
    return backends.current().gathered_numbers


def along(rows: Array, y: Array, pairs: Active) -> np.ndarray:
    """For each pair, `rows[feature] @ y[token]`."""
    count = len(pairs.token)
    size = max(1, numbers_a_call() // y.shape[-1])
    padding = (0, size - count % size)
    features = np.pad(pairs.feature.astype(np.int32), padding).reshape(-1, size)
    tokens = np.pad(pairs.token.astype(np.int32), padding).reshape(-1, size)
    rows = devices.on_devices(rows)
    y = devices.place(y, devices.WHOLE)
    return np.concatenate(jax.device_get([_dots(rows, y, *part) for part in zip(features, tokens, strict=True)]))[
        :count
    ]


@jax.jit
def _dots(rows: Array, y: Array, features: Array, tokens: Array) -> Array:
    return einsum("pi,pi->p", rows[features], y[tokens])


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError("The model's activations hold NaN or infinity. Check its weights and its attention scale.")


@dataclasses.dataclass(frozen=True, eq=False)
class Dictionary:
    """`sae` reads one hook point, and rebuilds the same one or, as a transcoder, the MLP's output.

    `config` is the SAE's, less whatever has no effect on this model. `warning` is for one of unknown place.
    """

    sae: SAE
    config: SAEConfig
    reads: str
    rebuilds: str
    warning: str | None

    @functools.cached_property
    def on_devices(self) -> SAE:
        return devices.on_devices(self.sae)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.sae.weights(), self.config)

    def input(self, reading: Reading) -> Array:
        return self._as_trained(reading, self.reads)

    def target(self, reading: Reading) -> Array:
        return self._as_trained(reading, self.rebuilds)

    def active(self, reading: Reading, counted: np.ndarray) -> Active:
        return active(self.on_devices, self.input(reading), counted)

    def scale_at_mlp_in(self, reading: Reading, block: Block) -> Array:
        """[tokens, 1]: what the SAE's own normalisation and the MLP's norm multiply its latents by."""
        return self._through_norm(1 / input_scale(self.sae, self.input(reading)), reading, block)

    def shift_at_mlp_in(self, reading: Reading, block: Block) -> Array:
        """[tokens, 1]: the mean that the SAE's own normalisation adds back, times the scale of the MLP's norm."""
        mean = self.input(reading).mean(-1, keepdims=True)
        return self._through_norm(mean * (self.config.normalize == "layer_norm"), reading, block)

    def _through_norm(self, size: Array, reading: Reading, block: Block) -> Array:
        return size if self.reads in _AFTER_THE_NORM else size * block.mlp_norm.scale(reading[self.reads])

    def _as_trained(self, reading: Reading, point: str) -> Array:
        x = reading[point]
        return x - x.mean(-1, keepdims=True) if self.config.centred and point not in _AFTER_THE_NORM else x


def raw_point(block: Block) -> str:
    """The output of the MLP itself. Where no norm follows it, that is mlp-out, and need not be read twice."""
    return "mlp-out" if block.after_mlp.kind == "none" else "mlp-raw"


def output_dictionary(lm: Transformer, layer: int, sae: SAE) -> Dictionary:
    block = lm.config.layout.blocks[layer]
    _require_sae("output", sae)
    rebuilds = raw_point(block) if sae.config.raw_output else "mlp-out"
    if sae.config.transcoder:
        reads, warning = _checked_place("transcoder", sae, lm, layer, _input_points(block))
    else:
        _, warning = _checked_place("output SAE", sae, lm, layer, ("mlp-out",))
        reads = rebuilds
    return Dictionary(sae, _effective(sae.config, block), reads, rebuilds, warning)


def input_dictionary(lm: Transformer, layer: int, sae: SAE, point_in: str | None) -> Dictionary:
    block = lm.config.layout.blocks[layer]
    _require_sae("input", sae)
    points = _input_points(block)
    if point_in is not None:
        points = (checked_point_in(block, point_in),)
    if sae.config.transcoder:
        raise InputError(
            "The input SAE is a transcoder, so it does not describe its own input. "
            "Give it as the output SAE, where its features are the outputs."
        )
    reads, warning = _checked_place("input SAE", sae, lm, layer, points)
    return Dictionary(sae, _effective(sae.config, block), reads, reads, warning)


def checked_point_in(block: Block, point_in: str) -> str:
    if (point := _on_block(point_in, block)) not in _input_points(block):
        raise InputError(f"An input SAE cannot read {point_in!r}. {suggest(point_in, _input_points(block))}")
    return point


def decoder_at_mlp_in(dictionary: Dictionary, block: Block) -> np.ndarray:
    """An input SAE's decoder as directions of the MLP's input, up to each token's scale."""
    return _at_mlp_in(dictionary.sae.weights()["decoder"], dictionary, block)


def resting_input(dictionary: Dictionary, block: Block) -> np.ndarray:
    """[3, width]: the MLP's input when no latent is active is their sum, times a token's scale, its shift and 1."""
    bias = dictionary.sae.weights()["decoder_bias"]
    scaled = _at_mlp_in(jnp.stack([bias, jnp.ones_like(bias)]), dictionary, block)
    zero = jnp.zeros_like(scaled[0])
    return np.vstack([scaled, zero if dictionary.reads == "mlp-in" else block.mlp_norm.affine(zero)])


def _at_mlp_in(rows: Array, dictionary: Dictionary, block: Block) -> np.ndarray:
    if dictionary.reads not in _AFTER_THE_NORM:
        rows = block.mlp_norm.centred(rows)
    return np.asarray(rows if dictionary.reads == "mlp-in" else block.mlp_norm.gained(rows))


def mlp_in_from(rebuilt: Array, source: Array, point: str, block: Block) -> Array:
    """The MLP's input if `source`, the value at `point`, were `rebuilt`. The norm keeps each token's true scale."""
    norm = block.mlp_norm
    if point not in _AFTER_THE_NORM:
        rebuilt = norm.centred(rebuilt) * norm.scale(source)
    return rebuilt if point == "mlp-in" else norm.affine(rebuilt)


def _input_points(block: Block) -> tuple[str, ...]:
    return ("mlp-normed", "mlp-in", block.mlp_source)


def _on_block(point: str, block: Block) -> str:
    """Files call the input of the MLP's norm resid-mid, also in a parallel block."""
    return block.mlp_source if point == "resid-mid" else point


def _require_sae(role: str, sae: object) -> None:
    if not isinstance(sae, SAE):
        raise InputError(f"The {role} SAE must come from load_sae; got {type(sae).__name__}.")


def _checked_place(role: str, sae: SAE, lm: Transformer, layer: int, points: tuple[str, ...]) -> tuple[str, str | None]:
    """Which of `points` the SAE reads, and a warning if only the user says so."""
    config = sae.config
    block = lm.config.layout.blocks[layer]
    wanted = f"Give an SAE of {' or '.join(points)} at layer {layer}."
    for name in ("encoder", "decoder"):
        if (width := sae.weights()[name].shape[1]) != lm.config.d_model:
            raise InputError(f"The {role} has width {width}, and the model {lm.config.d_model}. {wanted}")
    for name, array in sae.weights().items():
        finite_matrix(f"The {role}'s {name}", jnp.atleast_2d(array))
    if config.centred and block.mlp_norm.kind != "layer" and _ignores_the_mean(sae):
        raise InputError(
            f"The {role} ignores each input's mean, since its config sets center_writing_weights. TransformerLens "
            "skips that setting for a model without LayerNorm, such as this one. Set it to false there."
        )
    if config.point is None and len(points) > 1:
        remedy = 'add "jaxbil": {"point": POINT} to its config' if config.transcoder else "pass point_in (--point-in)"
        raise InputError(f"The {role}'s files do not say which of {', '.join(points)} it reads. To say so, {remedy}.")
    point = _on_block(config.point or points[0], block)
    if point not in points or config.layer not in (None, layer):
        place = f"{config.point or 'some hook point'} at layer {'?' if config.layer is None else config.layer}"
        raise InputError(f"The {role} was trained on {place}. {wanted}")
    if config.point is not None and config.layer is not None:
        return point, None
    return point, (
        f"The {role}'s files do not say where it was trained. It is taken to read {point} at layer {layer}; "
        "a high unexplained variance would show that it does not."
    )


def _ignores_the_mean(sae: SAE) -> bool:
    encoder = sae.weights()["encoder"]
    return bool(jnp.abs(encoder.mean(1)).max() < 1e-5 * jnp.abs(encoder).max())


def _effective(config: SAEConfig, block: Block) -> SAEConfig:
    norm = block.mlp_norm
    plain_norm = norm.gain is None and norm.bias is None
    return dataclasses.replace(
        config,
        point="mlp-in" if config.point == "mlp-normed" and plain_norm else config.point,
        raw_output=config.raw_output and block.after_mlp.kind != "none",
        centred=config.centred and norm.kind == "layer",
    )
