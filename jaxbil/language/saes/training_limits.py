"""What the SAEs' training needs: text, memory and disk."""

import shutil

import numpy as np

from jaxbil.errors import ConfigError, DataError, InputError, StorageError
from jaxbil.language.saes.activations import Shards, Spool, token_bytes
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.saes.task_weights import POINTS
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import format_bytes, require_memory, resolve_budget

_FEWEST_BATCHES = 16
_FEWEST_TOKENS_A_LATENT = 10
_STATE_COPIES = 3  # the weights, and Adam's two moments
_SHARDS_HELD = 5  # the first and the current one, as read, scaled and on the device
_SHRINK = "Lower sae_expansion or sae_batch_size."


def require_text(settings: SAESettings, width: int, tokens: int) -> None:
    latents = settings.sae_expansion * width
    needed = max(_FEWEST_BATCHES * settings.sae_batch_size, _FEWEST_TOKENS_A_LATENT * latents)
    if tokens < needed:
        more = "Raise sae_tokens" if settings.sae_tokens < needed else "Give more text"
        raise DataError(
            f"The SAEs need {needed:,} tokens, for {_FEWEST_BATCHES} batches and for {_FEWEST_TOKENS_A_LATENT} tokens "
            f"a latent, and would get {tokens:,}. {more}, or lower sae_batch_size and sae_expansion."
        )
    if (steps := tokens // settings.sae_batch_size * settings.sae_epochs) > np.iinfo(np.int32).max:
        raise ConfigError(f"sae_epochs makes {steps:,} optimiser steps, which is more than can be counted. Lower it.")


def require_host_memory(settings: SAESettings, width: int, shards: Shards) -> None:
    latents = settings.sae_expansion * width
    each = 2 * _state_bytes(settings, width) + _step_bytes(settings, width)
    needed = len(POINTS) * each + _SHARDS_HELD * shards.tokens * token_bytes(width)
    require_memory(needed, f"Training two SAEs of {latents:,} latents", _SHRINK)


def require_budget(settings: SAESettings, width: int, shards: Shards, memory_budget: float | None) -> None:
    """A lower bound. The engine knows the exact need, but only after the model has read the text."""
    needed = _step_bytes(settings, width) + shards.tokens * token_bytes(width)
    if needed > (budget := resolve_budget(memory_budget)):
        raise InputError(
            f"Training an SAE takes at least {format_bytes(needed)}, over the memory budget of "
            f"{format_bytes(budget)}. Raise the budget, or lower sae_expansion or sae_batch_size."
        )


def require_disk(settings: SAESettings, spool: Spool) -> None:
    activations = (spool.tokens - spool.written_tokens()) * token_bytes(spool.width)
    checkpoints = 3 * len(POINTS) * _state_bytes(settings, spool.width)  # two are kept while a third is written
    place = next(folder for folder in spool.folder.absolute().parents if folder.exists())
    if activations + checkpoints > (free := shutil.disk_usage(place).free):
        raise StorageError(
            f"Training the SAEs takes {format_bytes(activations + checkpoints)} of disk until it ends, and {place} has "
            f"{format_bytes(free)} free. Free some space, choose another folder with --out, or lower sae_tokens."
        )


def _state_bytes(settings: SAESettings, width: int) -> int:
    """Of one SAE's encoder and decoder, with their optimiser."""
    return _STATE_COPIES * 2 * settings.sae_expansion * width * width * 4


def _step_bytes(settings: SAESettings, width: int) -> int:
    """On one device: the state, its gradient, and a score for each latent on the device's part of the batch."""
    state = _state_bytes(settings, width)
    count = len(hosts.visible())
    tokens = settings.sae_batch_size // (count if count > len(POINTS) else 1)  # fewer devices take an SAE each
    return state + state // _STATE_COPIES + tokens * settings.sae_expansion * width * 4
