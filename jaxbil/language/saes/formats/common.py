"""Where a dictionary belongs in its model, from the names that other libraries give to hook points."""

import dataclasses
import json
import re
from typing import Any, Self

import numpy as np

from jaxbil.language.saes.sae import Origin, SAEConfig
from jaxbil.storage.options import Options
from jaxbil.storage.tensors import Tensors

Weights = dict[str, np.ndarray]
Config = dict[str, Any]

# In an exported config, this key holds what the library has no key for. Every library ignores it.
REMARKS = "jaxbil"

# TransformerLens's names after `blocks.N.`, with those of its TransformerBridge.
_HOOKS = {
    "hook_resid_pre": "resid-pre",
    "hook_in": "resid-pre",
    "hook_attn_out": "attn-out",
    "hook_resid_mid": "resid-mid",
    "hook_mlp_in": "resid-mid",  # a copy of the stream, taken before the norm
    "ln2.hook_in": "resid-mid",
    "ln2.hook_normalized": "mlp-normed",
    "ln2.hook_out": "mlp-in",
    "mlp.hook_in": "mlp-in",
    "mlp.hook_out": "mlp-out",
    "hook_mlp_out": "mlp-out",
    "hook_resid_post": "resid-post",
    "hook_out": "resid-post",
}
# The outputs of a Hugging Face block's modules. `post_attention_layernorm` is left out: it differs between families.
_OUTPUTS = {
    "": "resid-post",
    "attn": "attn-out",
    "attention": "attn-out",
    "self_attn": "attn-out",
    "ln_2": "mlp-in",
    "pre_feedforward_layernorm": "mlp-in",
    "mlp": "mlp-out",
    "post_feedforward_layernorm": "mlp-out",
}
_INPUTS = {"": "resid-pre", "mlp": "mlp-in"}
_BEFORE_A_POST_NORM = ("attn", "attention", "self_attn", "mlp")
_HOOK = re.compile(r"blocks\.(\d+)\.(.+)")
_MODULE = re.compile(r"(?:\w+\.)*?(?:layers|h)\.(\d+)(?:\.([\w.]+))?")


@dataclasses.dataclass(frozen=True)
class Place:
    """The fields of `SAEConfig` that say where it belongs. A point that jaxbil lacks keeps its foreign name."""

    point: str | None = None
    layer: int | None = None
    raw_output: bool = False
    centred: bool = False

    @classmethod
    def of(cls, config: SAEConfig) -> Self:
        return cls(config.point, config.layer, config.raw_output, config.centred)

    def given_to(self, config: SAEConfig) -> SAEConfig:
        return dataclasses.replace(config, **dataclasses.asdict(self))


def matrices(tensors: Tensors, inputs: int, latents: int, outputs: int) -> Weights:
    """`W_enc` [inputs, latents], `W_dec` [latents, outputs] and `b_dec`."""
    return {
        "encoder": tensors.floats("W_enc", inputs, latents).T,
        "decoder": tensors.floats("W_dec", latents, outputs),
        "decoder_bias": tensors.floats("b_dec", outputs),
    }


def gate_as_threshold(encoder: np.ndarray, log_scale: np.ndarray, gate_bias: np.ndarray, bias: np.ndarray) -> Weights:
    """A gated encoder is a JumpReLU: its gate opens exactly where its magnitude passes a fixed threshold."""
    scale = np.exp(log_scale)
    return {"encoder": encoder * scale[:, None], "encoder_bias": bias, "threshold": bias - scale * gate_bias}


def threshold_as_gate(weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log scale, the gate's bias and the magnitude's bias of a gated encoder with the same latents."""
    bias = weights["encoder_bias"]
    return np.zeros_like(bias), bias - weights["threshold"], bias


def as_matrices(weights: Weights) -> Weights:
    """The inverse of `matrices`."""
    return {"W_enc": weights["encoder"].T, "W_dec": weights["decoder"], "b_dec": weights["decoder_bias"]}


def origin(library: str, config: Config, tensors: Tensors, unused: Weights | None = None) -> Origin:
    """Call it once the tensors have been taken."""
    unused = unused or {}
    dtypes = {**tensors.dtypes, **{name: array.dtype.name for name, array in unused.items()}}
    values = {name: array.tolist() for name, array in unused.items()}
    own = {key: value for key, value in config.items() if key != REMARKS}
    return Origin(library, json.dumps(own), json.dumps(dtypes), json.dumps(values))


def remarks(config: SAEConfig, implied: Place, *, transcoder: bool) -> Config:
    """The entry to add to a library's config, which by itself says `implied`. It is empty if that is all."""
    facts = dataclasses.asdict(Place.of(config))
    unsaid = {name: value for name, value in facts.items() if value not in (None, getattr(implied, name))}
    if transcoder:
        unsaid["transcoder"] = True
    return {REMARKS: unsaid} if unsaid else {}


def with_remarks(config: SAEConfig, options: Options) -> SAEConfig:
    """The inverse of `remarks`."""
    said = Options(options.path, options.get(REMARKS, dict, {}))
    kinds = {"point": str, "layer": int, "raw_output": bool, "centred": bool, "transcoder": bool}
    return dataclasses.replace(
        config, **{key: said.get(key, kind, getattr(config, key)) for key, kind in kinds.items()}
    )


def of_hook(name: str) -> Place | None:
    """For a TransformerLens name, such as `blocks.3.hook_mlp_out`."""
    match = _HOOK.fullmatch(name)
    if match is None:
        return None
    return Place(_HOOKS.get(match[2], name), int(match[1]), raw_output=match[2] == "mlp.hook_out")


def of_module(name: str, *, reads_input: bool = False) -> Place | None:
    """For a Hugging Face module, such as `model.layers.3.mlp`. Its output is read, unless `reads_input` is set."""
    match = _MODULE.fullmatch(name)
    if match is None:
        return None
    module = match[2] or ""
    points = _INPUTS if reads_input else _OUTPUTS
    return Place(points.get(module, name), int(match[1]), raw_output=module in _BEFORE_A_POST_NORM)


def of_module_end(name: str) -> Place | None:
    """For Gemma Scope 2's names, such as `model.layers.3.output` and `model.layers.3.self_attn.o_proj.input`."""
    module, _, end = name.rpartition(".")
    place = of_module(module, reads_input=end == "input") if end in ("input", "output") else None
    if place and place.point == module:
        return dataclasses.replace(place, point=name)
    return place
