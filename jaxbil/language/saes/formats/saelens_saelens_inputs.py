"""What SAELens and TransformerLens did to an SAE's inputs in training, folded into its weights where possible."""

import logging
import math
from pathlib import Path

from jaxbil.errors import CheckpointError, InputError
from jaxbil.language.saes.formats.common_parts import Weights
from jaxbil.language.saes.sae import SAEConfig
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source

_log = logging.getLogger(__name__)
_PER_INPUT = {"layer_norm": "layer_norm", "constant_norm_rescale": "constant_norm"}
_AVERAGE = "expected_average_only_in"
_SCALER = "activation_scaler.json"


def normalization(
    options: Options, source: Source, transcoder: bool, input_scale: float | None
) -> tuple[str | None, float | None]:
    """What is applied to each input, and the one scale of all inputs. An SAE has at most one of them."""
    choices = ["none", False] if transcoder else ["none", False, True, _AVERAGE, *_PER_INPUT]
    mode = options.choice("normalize_activations", choices, "none")
    if mode not in (True, _AVERAGE):
        if input_scale is not None:
            raise InputError(f"{options.path} needs no input_scale. Leave it out.")
        return _PER_INPUT.get(mode), None
    if input_scale is None:
        input_scale = _recorded_scale(source)
    if input_scale is None:
        raise CheckpointError(
            f"{options.path} sets normalize_activations to {_AVERAGE}, and no {_SCALER} beside it has the scale. Pass "
            "input_scale: sqrt(d_in) over the inputs' mean norm, or 1 if it was already folded into the weights. "
            "For a published SAE, SAELens's pretrained_saes.yaml gives it as norm_scaling_factor."
        )
    return None, input_scale


def mode_of(config: SAEConfig) -> str:
    """`normalize_activations` for an SAE whose scale, if it had one, is in its weights."""
    modes = {ours: theirs for theirs, ours in _PER_INPUT.items()}
    return "none" if config.normalize is None else modes[config.normalize]


def _recorded_scale(source: Source) -> float | None:
    """A checkpoint from mid-training has the scale in a file of its own."""
    path = source.find(_SCALER)
    if path is None:
        return None
    scaler = Options.load(path)
    scaler.choice("has_whitening", [False], False)
    scale = scaler.get("scaling_factor", int | float, None)
    if scale is not None and (isinstance(scale, bool) or not 0 < scale < math.inf):
        raise scaler.invalid("scaling_factor", "a positive number")
    scaler.refuse_unknown([])
    return scale


def with_scale(weights: Weights, scale: float) -> Weights:
    return {
        **weights,
        "encoder": weights["encoder"] * scale,
        "decoder": weights["decoder"] / scale,
        "decoder_bias": weights["decoder_bias"] / scale,
    }


def with_centring(weights: Weights, config: SAEConfig, path: Path) -> Weights:
    """Weights that give for `x` what these give for `x - x.mean()`."""
    # layer_norm subtracts the mean itself. No weights can do so before constant_norm: that is left to the caller.
    if config.normalize:
        return weights
    _log.warning(
        "%s sets center_writing_weights, so this SAE ignores each input's mean. TransformerLens skips that setting "
        "for a model with RMSNorm: for such a model, set it to false there.",
        path,
    )
    means = weights["encoder"].mean(1, keepdims=True)
    centred = {**weights, "encoder": weights["encoder"] - means}
    if config.center:  # the decoder's bias is subtracted after the centring, so its own mean still counts
        centred["encoder_bias"] = weights["encoder_bias"] - means[:, 0] * weights["decoder_bias"].sum()
    if "skip" in weights:
        centred["skip"] = weights["skip"] - weights["skip"].mean(1, keepdims=True)
    return centred
