"""The three kinds of outputs: an SAE's `Features`, a `TranscoderFeatures`, and `Directions`, such as tokens."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import CheckpointError, InputError, NotQuadraticError
from jaxbil.language import words
from jaxbil.language.attribution.record import name_of
from jaxbil.language.attribution.units import NEURON
from jaxbil.language.circuits.dictionaries import Active, Dictionary, Reading, along, everywhere
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.saes.sae import SAE, input_scale
from jaxbil.language.words import Logit
from jaxbil.runtime.devices import ByRows
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.source import check_contents
from jaxbil.storage.tensors import Tensors, require_finite
from jaxbil.storage.torch_file import load_torch
from jaxbil.tensor.arrays import as_floats, as_python, einsum

STRONGEST_SHARE = 0.1  # a direction has no threshold, so this share of the tokens counts as its active ones

_encode = ByRows(SAE.encode, apart=True)
_preactivations = ByRows(SAE._preactivations)

_NAMED = (".npz", ".safetensors")
_TORCH = (".pt", ".pth")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outputs:
    """Each output is `scale * (readout @ y) + offset`, where y is the value at `point`.

    Its row of `decoder` is the direction of y in which it is written.
    """

    point: str
    readout: Array
    offset: Array
    decoder: Array
    dictionary: Dictionary | None = None
    logits: tuple[Logit, ...] = ()  # of the first outputs, if those are tokens

    is_dense: ClassVar[bool] = False  # whether every output has a value on every token

    @property
    def is_scaled(self) -> bool:
        return False

    def scale(self, reading: Reading) -> Array:
        """[tokens, 1]."""
        return jnp.ones_like(reading[self.point][..., :1])

    def values(self, reading: Reading) -> Array:
        """[tokens, outputs], before any threshold."""
        return einsum("...i,oi->...o", reading[self.point], self.readout)

    def active(self, reading: Reading, counted: np.ndarray) -> Active:
        assert self.dictionary is not None
        return self.dictionary.active(reading, counted)

    def true_values(self, reading: Reading, pairs: Active) -> np.ndarray:
        """What the real MLP gives on those pairs."""
        return pairs.value

    def activation(self, reading: Reading, feature: int) -> Array:
        """[...]: what an edit of that output should change."""
        return einsum("...i,i->...", reading[self.point], self.readout[feature])

    def gate(self, reading: Reading, feature: int) -> Array:
        """[...]: the output is active on the tokens where this is above its `threshold`."""
        assert self.dictionary is not None
        return _encode(self.dictionary.on_devices, self.dictionary.input(reading))[..., feature]

    def threshold(self, gates: np.ndarray) -> float:
        return 0.0

    def logit(self, feature: int) -> Logit | None:
        """The token whose logit that output is, if it is one."""
        return self.logits[feature] if feature < len(self.logits) else None

    def fingerprints(self) -> dict[str, str]:
        """Its one entry of a run's config."""
        assert self.dictionary is not None
        return {"sae_out_fingerprint": self.dictionary.fingerprint}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Features(Outputs):
    """An SAE's pre-activations."""

    dictionary: Dictionary

    @property
    def is_scaled(self) -> bool:
        return self.dictionary.config.normalize is not None

    def scale(self, reading: Reading) -> Array:
        return input_scale(self.dictionary.sae, self.dictionary.input(reading))

    def values(self, reading: Reading) -> Array:
        return _preactivations(self.dictionary.on_devices, self.dictionary.input(reading))

    def activation(self, reading: Reading, feature: int) -> Array:
        return self.gate(reading, feature)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderFeatures(Outputs):
    """The real MLP's output along each feature's decoder, on the tokens where the transcoder has it active."""

    def true_values(self, reading: Reading, pairs: Active) -> np.ndarray:
        return along(self.readout, reading[self.point], pairs)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Directions(Outputs):
    """Tokens, which come first and have `logits`, then neurons, then the user's own. Each has a value everywhere."""

    labels: tuple[str, ...]

    is_dense = True

    def fingerprints(self) -> dict[str, str]:
        """A token is known by its number, since its direction comes from a pass that rounds with the devices."""
        others = {"readout": self.readout[len(self.logits) :]}
        return {"directions_fingerprint": fingerprint(others, (*self.labels, *map(Logit.as_pair, self.logits)))}

    def active(self, reading: Reading, counted: np.ndarray) -> Active:
        return everywhere(np.asarray(self.values(reading)), counted)

    def gate(self, reading: Reading, feature: int) -> Array:
        return self.activation(reading, feature)

    def threshold(self, gates: np.ndarray) -> float:
        return float(np.quantile(gates, 1 - STRONGEST_SHARE))


def features_of(dictionary: Dictionary) -> Outputs:
    config = dictionary.config
    weights = dictionary.sae.weights()
    decoder = weights["decoder"]
    if config.transcoder:
        lengths = jnp.linalg.norm(decoder, axis=1, keepdims=True)
        readout = decoder / jnp.where(lengths > 0, lengths, 1)
        return TranscoderFeatures(
            point=dictionary.rebuilds,
            readout=_centred(readout) if config.centred else readout,
            offset=jnp.zeros(len(decoder)),
            decoder=decoder,
            dictionary=dictionary,
        )
    if config.bilinear:
        raise NotQuadraticError(
            "The output SAE's encoder multiplies two halves, so it is not affine and its features are not quadratic "
            "in the MLP's input. Use an SAE with a plain encoder."
        )
    encoder = weights["encoder"]
    offset = weights["encoder_bias"]
    if config.center:
        offset -= einsum("fi,i->f", encoder, weights["decoder_bias"])
    readout = _centred(encoder) if config.centred or config.normalize == "layer_norm" else encoder
    return Features(point=dictionary.rebuilds, readout=readout, offset=offset, decoder=decoder, dictionary=dictionary)


def directions_of(
    lm: Transformer, layer: int, tokens: str | Iterable[str] | None, neurons: Any = None, directions: Any = None
) -> Directions:
    """`directions` are vectors of mlp-out: one, the rows of a matrix, or a mapping from labels."""
    logits = tuple(dict.fromkeys(Logit.of(lm, word) for word in _several(tokens)))
    labelled = list(zip((logit.label(lm) for logit in logits), words.directions(lm, logits), strict=True))
    labelled += {name_of(NEURON, layer, index): _written_by(lm, layer, index) for index in _several(neurons)}.items()
    for label, vector in _labelled(directions).items():
        labelled.append((str(label), np.asarray(as_floats(f"Direction {label!r}", vector, width=lm.config.d_model))))
    if not labelled:
        raise InputError("Give at least one token, neuron or direction.")
    for label, vector in labelled:
        if not (np.isfinite(vector).all() and vector.any()):
            raise InputError(f"The direction {label!r} is zero, or holds NaN or infinity. Leave it out.")
    rows = jnp.asarray(np.stack([vector for _, vector in labelled]))
    labels = tuple(label for label, _ in labelled)
    return Directions(
        point="mlp-out", readout=rows, offset=jnp.zeros(len(rows)), decoder=rows, labels=labels, logits=logits
    )


def _written_by(lm: Transformer, layer: int, neuron: Any) -> np.ndarray:
    """Its length is such that the neuron adds just its own activation, before the scale of any norm that follows."""
    block = parts_of(lm).block(layer)
    down = block.mlp.down.matrix
    if type(neuron := as_python(neuron)) is not int or not 0 <= neuron < down.shape[1]:
        raise InputError(f"A neuron of this MLP is a whole number from 0 to {down.shape[1] - 1}; got {neuron!r}.")
    column = np.asarray(block.after_mlp.gained(block.after_mlp.centred(down[:, neuron])))
    return column / (column @ column or 1)


def _several(values: Any) -> list[Any]:
    if values is None:
        return []
    is_one = isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    return [values] if is_one else list(values)


def _labelled(directions: Any) -> Mapping[Any, Any]:
    if directions is None or isinstance(directions, Mapping):
        return directions or {}
    rows = np.atleast_2d(np.asarray(as_floats("directions", directions)))
    return {f"direction {index}": row for index, row in enumerate(rows)}


def _centred(rows: Array) -> Array:
    """Reading a vector less its mean is reading it with rows less their means."""
    return rows - rows.mean(1, keepdims=True)


def load_directions(name: str | os.PathLike[str], width: int) -> dict[str, np.ndarray]:
    """By label. A vector has its name in the file, or else the file's; a matrix's rows add their numbers to it."""
    path = Path(name).expanduser()
    directions: dict[str, np.ndarray] = {}
    arrays = _arrays(path)
    for label, array in arrays.items():
        is_of_a_probe = array.shape[-1:] != (width,) or label.removesuffix("bias") + "weight" in arrays
        if label.rpartition(".")[2] == "bias" and is_of_a_probe:  # it shifts the output, and is no direction
            continue
        if array.ndim not in (1, 2) or array.shape[-1] != width or not array.size:
            raise CheckpointError(
                f"In {path}, {label} has shape {list(array.shape)}. Save vectors of the model's width, [{width}], or "
                f"a matrix with one in each row, [directions, {width}]."
            )
        if jnp.issubdtype(array.dtype, jnp.floating):
            require_finite(path, label, array)
        rows = array.reshape(-1, width)
        directions.update({label if len(rows) == 1 else f"{label}[{index}]": row for index, row in enumerate(rows)})
    return directions


def _arrays(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return {path.stem: _npy(path)}
    if suffix in _TORCH:
        return _torch(path)
    if suffix in _NAMED:
        return _named(Tensors.open(path))
    raise CheckpointError(f"Cannot read directions from {path}. Give a .npy, .npz, .safetensors or .pt file.")


def _torch(path: Path) -> dict[str, np.ndarray]:
    saved = load_torch(path)
    if isinstance(saved, np.ndarray):
        return {path.stem: saved}
    if isinstance(saved, list | tuple) and all(isinstance(item, np.ndarray) for item in saved):
        return {f"{path.stem}[{index}]": item for index, item in enumerate(saved)}
    return _named(Tensors.of(path, saved))


def _named(tensors: Tensors) -> dict[str, np.ndarray]:
    if tensors.beside:
        raise CheckpointError(
            f"{tensors.path} holds a state dict, and {tensors.beside[0]} beside it. Save the directions in one dict."
        )
    return {name: tensors.floats(name, *[None] * len(shape)) for name, shape in tensors.shapes().items()}


def _npy(path: Path) -> np.ndarray:
    check_contents(path)
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise CheckpointError(
            f"{path} is truncated, or holds no plain array ({error}). Save one array with np.save, or several by name "
            "with np.savez."
        ) from error
