"""Where an SAE belongs in its model: from the names that other libraries give to hook points, and into an export."""

import dataclasses
import re
from typing import Any, Self

from jaxbil.language.saes.sae import SAEConfig
from jaxbil.storage.options import Options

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
class HookPoint:
    """The fields of `SAEConfig` that say where it belongs. A point that jaxbil lacks keeps its foreign name."""

    point: str | None = None
    layer: int | None = None
    raw_output: bool = False
    centred: bool = False

    @classmethod
    def of(cls, config: SAEConfig) -> Self:
        return cls(config.point, config.layer, config.raw_output, config.centred)

    def applied_to(self, config: SAEConfig) -> SAEConfig:
        return dataclasses.replace(config, **dataclasses.asdict(self))


def from_transformer_lens(name: str) -> HookPoint | None:
    """For a TransformerLens name, such as `blocks.3.hook_mlp_out`."""
    match = _HOOK.fullmatch(name)
    if match is None:
        return None
    return HookPoint(_HOOKS.get(match[2], name), int(match[1]), raw_output=match[2] == "mlp.hook_out")


def from_module(name: str, *, reads_input: bool = False) -> HookPoint | None:
    """For a Hugging Face module, such as `model.layers.3.mlp`. Its output is read, unless `reads_input` is set."""
    match = _MODULE.fullmatch(name)
    if match is None:
        return None
    module = match[2] or ""
    points = _INPUTS if reads_input else _OUTPUTS
    return HookPoint(points.get(module, name), int(match[1]), raw_output=module in _BEFORE_A_POST_NORM)


def from_module_end(name: str) -> HookPoint | None:
    """For Gemma Scope 2's names, such as `model.layers.3.output` and `model.layers.3.self_attn.o_proj.input`."""
    module, _, end = name.rpartition(".")
    found = from_module(module, reads_input=end == "input") if end in ("input", "output") else None
    if found and found.point == module:
        return dataclasses.replace(found, point=name)
    return found


def remarks(config: SAEConfig, implied: HookPoint, *, transcoder: bool) -> dict[str, Any]:
    """The entry to add to a library's config, which by itself says `implied`. It is empty if that is all."""
    facts = dataclasses.asdict(HookPoint.of(config))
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
