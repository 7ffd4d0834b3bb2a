"""The outputs and the input SAE that a config names, loaded and checked before any long work."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxbil.errors import ConfigError
from jaxbil.language.circuits.config import CircuitsConfig
from jaxbil.language.circuits.dictionaries import Dictionary
from jaxbil.language.circuits.outputs import Directions, Outputs, directions_of
from jaxbil.language.circuits.outputs_directions import load_directions
from jaxbil.language.circuits.site import checked_sides
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.loading import load_sae_for
from jaxbil.language.saes.sae import SAE, is_large, within_budget
from jaxbil.runtime import devices, devices_sharding
from jaxbil.storage.identity_fingerprints import fingerprint


@dataclasses.dataclass(frozen=True)
class Sides:
    """`outputs` is None while the SAEs are still to be trained. `features` is their number."""

    outputs: SAE | Directions | None
    sae_in: SAE | None
    features: int
    fingerprints: dict[str, str | None]


def check_choice(config: CircuitsConfig) -> None:
    """What needs no model to be refused."""
    kinds = {
        "--sae-out": config.sae_out is not None,
        "--train-saes": config.train_saes,
        "--tokens" if config.tokens else "--directions": config.has_directions,
    }
    chosen = [flag for flag, given in kinds.items() if given]
    if not chosen:
        raise ConfigError('Say what to explain: --tokens " not", --directions FILE, --sae-out SAE or --train-saes.')
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} are different kinds of output. Give one of them in each run.")
    if config.train_saes and (config.sae_in or config.point_in):
        raise ConfigError("--train-saes trains the input SAE too. Leave out --sae-in and --point-in.")
    if config.has_directions and config.prompts:
        raise ConfigError("--prompts searches an SAE's features, and this run has none. Leave it and --against out.")


def load_sides(lm: Transformer, config: CircuitsConfig, memory_budget: float | None) -> Sides:
    width = lm.config.d_model
    if config.train_saes:
        return Sides(None, None, config.sae_expansion * width, {})
    outputs: SAE | Directions
    if config.sae_out is None:
        directions = None if config.directions is None else load_directions(config.directions, width)
        outputs = directions_of(lm, config.tokens, directions)
    else:
        outputs = within_budget(load_sae_for(config.sae_out, config.layer, "mlp-out"), memory_budget)
    sae_in = None
    if config.sae_in is not None:
        sae_in = within_budget(load_sae_for(config.sae_in, config.layer, config.point_in or "mlp-in"), memory_budget)
    checked, inputs = checked_sides(lm, config.layer, outputs, sae_in, config.point_in)
    return Sides(outputs, sae_in, len(checked.readout), side_fingerprints(checked, inputs))


def sae_weights(sides: Sides, width: int, memory_budget: float | None) -> list[dict[str, Any]]:
    """Of each SAE. Those that are still to be trained give the placed shapes of their matrices."""
    if sides.outputs is not None:
        return [sae.weights() for sae in (sides.outputs, sides.sae_in) if isinstance(sae, SAE)]
    matrix = jax.ShapeDtypeStruct((sides.features, width), "float32")
    if is_large({"encoder": matrix, "decoder": matrix}, memory_budget):
        spec = devices_sharding.spec_of(matrix.shape, jax.local_device_count())
        matrix = matrix.update(sharding=NamedSharding(devices.local_mesh(), spec))
    return 2 * [{"encoder": matrix, "decoder": matrix}]


def side_fingerprints(outputs: Outputs, inputs: Dictionary | None) -> dict[str, str | None]:
    key = "directions_fingerprint" if isinstance(outputs, Directions) else "sae_out_fingerprint"
    return {key: outputs_fingerprint(outputs), "sae_in_fingerprint": None if inputs is None else _of_sae(inputs)}


def outputs_fingerprint(outputs: Outputs) -> str:
    if isinstance(outputs, Directions):
        return fingerprint({"readout": outputs.readout}, outputs.labels)
    assert outputs.dictionary is not None
    return _of_sae(outputs.dictionary)


def _of_sae(dictionary: Dictionary) -> str:
    return fingerprint(dictionary.sae.weights(), dictionary.config)
