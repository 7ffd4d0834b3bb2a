"""Where a SAELens SAE belongs, which depends on how TransformerLens had processed the model's weights."""

import dataclasses
import re

from jaxbil.errors import CheckpointError
from jaxbil.language.saes.formats import common
from jaxbil.language.saes.formats.common import Place
from jaxbil.language.saes.formats.common_parts import REMARKS
from jaxbil.storage.options import Options

# Earlier versions of SAELens took TransformerLens's defaults, which fold the norms and centre the writing weights.
_FIRST_UNPROCESSED = (3, 19, 2)
# Earlier versions of SAELens run only with TransformerLens 2 or older.
_FIRST_WITH_LENS_3 = (6,)
# The residual stream, what is added to it, and the copies of it that a block reads.
_STREAM_HOOKS = re.compile(
    r"hook_(resid_\w+|(attn|mlp)_(in|out)|[qkv]_input|(pos_)?embed)$|(\d|mlp)\.hook_out$|\d\.hook_in$"
)
_LAYER_NORM_MODELS = re.compile(r"gpt-?2|pythia|neox", re.IGNORECASE)
_RMS_NORM_MODELS = re.compile(r"llama|mistral|qwen|gemma|smollm", re.IGNORECASE)


def metadata_of(options: Options) -> Options:
    """Configs before version 6 are flat."""
    return Options(options.path, {**options.values, **options.get("metadata", dict, {})})


def place_of(metadata: Options, transcoder: bool) -> Place:
    hook = _hook(metadata)
    if hook is None:
        return Place()
    # SAELens files Gemma Scope 2's transcoders under a hook before the norm, and keeps the true one beside it.
    if place := common.of_module_end(metadata.get("hf_hook_name", str, "")):
        return place
    place = common.of_hook(hook)
    if place is None and (module := common.of_module(hook)):
        return module
    place = place or Place(hook)

    if place.point == "mlp-in" and _processed(metadata, "fold_ln"):
        place = dataclasses.replace(place, point="mlp-normed")
    elif place.point == "mlp-normed" and _hook_follows_gain(metadata):
        place = dataclasses.replace(place, point="mlp-in")
    if _is_unsure(metadata):
        place = dataclasses.replace(place, point=None)
    if transcoder:
        written = common.of_hook(metadata.get("hook_name_out", str, "")) or Place()
        place = dataclasses.replace(place, raw_output=written.raw_output)
    touches_stream = transcoder or _STREAM_HOOKS.search(hook) is not None
    return dataclasses.replace(place, centred=touches_stream and _processed(metadata, "center_writing_weights"))


def states_centred_input(metadata: Options) -> bool:
    """Whether the config itself, and not just a default, says that each input's mean was taken away in training."""
    if not _model_settings(metadata).get("center_writing_weights", bool, False):
        return False
    if _RMS_NORM_MODELS.search(metadata.get("model_name", str, "")):  # TransformerLens skips the setting for these
        return False
    hook = _hook(metadata)
    if hook is None:
        raise CheckpointError(
            f"{metadata.path} sets center_writing_weights, which centres some hook points and not others, and does "
            "not say which one this SAE reads. Add its hook_name there."
        )
    return _STREAM_HOOKS.search(hook) is not None


def require_settled(metadata: Options) -> None:
    if _is_unsure(metadata) and "point" not in metadata.get(REMARKS, dict, {}):
        raise CheckpointError(
            f"{metadata.path} reads {_hook(metadata)}, which is before a LayerNorm's gain in TransformerLens 3, and "
            f'after it in earlier versions. Say which one trained it: add "{REMARKS}": {{"point": "mlp-normed"}} there '
            'for version 3, or "mlp-in" for an earlier one.'
        )


def _is_unsure(metadata: Options) -> bool:
    is_in_the_norm = (_hook(metadata) or "").endswith("ln2.hook_normalized")
    return is_in_the_norm and _has_unfolded_layer_norm(metadata) and not _trained_before(metadata, _FIRST_WITH_LENS_3)


def _hook(metadata: Options) -> str | None:
    name = metadata.values.get("hook_name") or metadata.values.get("hook_point")
    return name if isinstance(name, str) else None


def _hook_follows_gain(metadata: Options) -> bool:
    """Before version 3, TransformerLens's `hook_normalized` came after a LayerNorm's gain, but not an RMSNorm's."""
    return _has_unfolded_layer_norm(metadata) and _trained_before(metadata, _FIRST_WITH_LENS_3)


def _has_unfolded_layer_norm(metadata: Options) -> bool:
    model = metadata.get("model_name", str, "")
    return _LAYER_NORM_MODELS.search(model) is not None and not _processed(metadata, "fold_ln")


def _processed(metadata: Options, step: str) -> bool:
    """Whether TransformerLens applied this step to the model's weights."""
    hooked = metadata.get("model_class_name", str, "HookedTransformer") == "HookedTransformer"
    return _model_settings(metadata).get(step, bool, hooked and _trained_before(metadata, _FIRST_UNPROCESSED))


def _model_settings(metadata: Options) -> Options:
    return Options(metadata.path, metadata.get("model_from_pretrained_kwargs", dict, {}))


def _trained_before(metadata: Options, version: tuple[int, ...]) -> bool:
    numbers = re.findall(r"\d+", metadata.get("sae_lens_training_version", str, ""))
    if not numbers:
        # Version 3 renamed this key. A newer config with no version was converted from another library.
        return "hook_point" in metadata.values
    return tuple(map(int, numbers)) < version
