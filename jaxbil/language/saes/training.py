"""The stage that trains SAEs of one MLP's input and output, and saves them as models.

All hosts call it together. Only the lead has the activations on disk, and it sends the others each epoch's.
"""

import dataclasses
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxbil.errors import ConfigError, DataError, InputError, StorageError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.activations import Scaling, Shards, Spool, fill, token_bytes
from jaxbil.language.saes.config import TRAINED_POINTS, SAESettings
from jaxbil.language.saes.loading import load_sae, save_sae
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.language.saes.task import as_sae, is_dead, make_task
from jaxbil.language.text.documents import TextSample
from jaxbil.runtime import hosts
from jaxbil.runtime.resources import format_bytes, require_memory, resolve_budget
from jaxbil.storage.stage import Stage
from jaxbil.sweep.engine import Trained, train_stage

_log = logging.getLogger(__name__)

# Of the training, after which the earlier versions of the output SAE are kept. Each trained twice as long as the last.
VERSION_SIXTEENTHS = (1, 2, 4, 8)

_SPOOL = "activations"
_TRAINING = "training"
_MANY_DEAD = 0.3

_FEWEST_BATCHES = 16
_FEWEST_TOKENS_A_LATENT = 10
_STATE_COPIES = 3  # the weights, and Adam's two moments
_SHARDS_HELD = 5  # the first and the current one, as read, scaled and on the device
_SHRINK = "Lower sae_expansion or sae_batch_size."


class SAEDiverged(InputError):
    """All hosts raise it together."""


@dataclasses.dataclass(frozen=True)
class TrainedSAEs:
    """`earlier` has the output SAE after each of the `VERSION_SIXTEENTHS`, if they were asked for."""

    sae_in: SAE
    sae_out: SAE
    earlier: list[SAE]


@dataclasses.dataclass(frozen=True)
class SAETrainer:
    """Trains the two SAEs of an MLP of that `width`, on at most that many `tokens`."""

    settings: SAESettings
    width: int
    tokens: int
    keeps_versions: bool = False
    mixed_precision: bool = False

    @property
    def shards(self) -> Shards:
        """A version is kept at the end of a shard, so there must then be a multiple of 16."""
        tokens = min(self.tokens, self.settings.sae_tokens)
        return Shards.of(tokens, self.settings.sae_batch_size, 16 if self.keeps_versions else 1)

    def check(self, stage: Stage | None = None) -> None:
        """Refuse what cannot train. Given the `stage`, this checks the space on its disk too."""
        settings = self.settings
        if settings.sae_k > (latents := settings.sae_expansion * self.width):
            raise ConfigError(f"sae_k is {settings.sae_k}, but the SAEs have {latents} latents. Lower it.")
        _require_text(settings, self.width, min(self.tokens, settings.sae_tokens))
        _require_host_memory(settings, self.width, self.shards)
        # Once training has a checkpoint, the activations are on disk already, or needed no more.
        if stage is not None and not hosts.from_lead((stage / _TRAINING).path.exists):
            hosts.from_lead(lambda: _require_disk(settings, self._spool(stage)))

    def run(
        self,
        lm: Transformer,
        layer: int,
        text: TextSample,
        stage: Stage,
        folder: Path,
        *,
        seed: int = 0,
        memory_budget: float | None,
        progress: bool,
    ) -> None:
        """Train them into `folder`, unless they are there."""
        spool = self._spool(stage)
        _require_budget(self.settings, self.width, spool.shards, memory_budget)
        stage.begin()  # first, since it clears the folder of an attempt that this run gives up
        paths = self._paths(folder)
        if not hosts.from_lead(lambda: all(path.exists() for path in paths)):
            self.check(stage)
            _log.info("Training SAEs around layer %d on %s tokens.", layer, f"{spool.tokens:,}")
            fill(spool, lm, layer, text.rows(), progress)
            try:
                saes = self.train_on(
                    spool, layer, stage / _TRAINING, seed=seed, memory_budget=memory_budget, progress=progress
                )
            except SAEDiverged:
                hosts.from_lead(spool.remove)  # a run that goes on without these SAEs would keep it for good
                raise
            hosts.from_lead(lambda: _save(saes, paths))
        hosts.from_lead(spool.remove)

    def saved(self, folder: Path) -> TrainedSAEs:
        """They are always read from `folder`, so that those that are analysed are those that are saved."""
        sae_in, sae_out, *earlier = hosts.from_lead(lambda: list(map(load_sae, self._paths(folder))))
        return TrainedSAEs(sae_in, sae_out, earlier)

    def train_on(
        self,
        spool: Spool,
        layer: int,
        stage: Stage | None,
        *,
        seed: int = 0,
        memory_budget: float | None,
        progress: bool,
    ) -> list[SAE]:
        """From a full spool: the input SAE, the output SAE, and its earlier versions."""
        scaling = hosts.from_lead(lambda: Scaling.of(spool.shard(0)))
        task = make_task(self.settings, spool.width, spool.shards)
        keep = [task.epochs * sixteenths // 16 for sixteenths in VERSION_SIXTEENTHS if self.keeps_versions]
        points = range(len(TRAINED_POINTS))
        trained = train_stage(
            stage,
            dataclasses.replace(task, keep=keep, mixed_precision=self.mixed_precision),
            # Members of one seed would share one core.
            [{"seed": (len(points) * seed + point) % 2**32, "point": point} for point in points],
            lambda epoch: hosts.from_lead(lambda: scaling(spool.shard(epoch % spool.shards.count))),
            check_data=False,
            memory_budget=memory_budget,
            progress=progress,
        )

        def built(point: int, weights: Mapping[str, np.ndarray]) -> SAE:
            config = SAEConfig(activation="topk", k=self.settings.sae_k, point=TRAINED_POINTS[point], layer=layer)
            return as_sae(config, weights, scaling.mean[point], scaling.scale[point])

        for point in points:
            _judge(trained, point, self.settings)
        output = TRAINED_POINTS.index("mlp-out")
        kept = trained.kept(output)
        earlier = [built(output, {name: kept[name][version] for name in kept}) for version in range(len(keep))]
        return [*(built(point, trained.weights(point)) for point in points), *earlier]

    def _paths(self, folder: Path) -> list[Path]:
        versions = range(len(VERSION_SIXTEENTHS) if self.keeps_versions else 0)
        return [folder / name for name in ("sae-in", "sae-out", *(f"sae-out-v{version}" for version in versions))]

    def _spool(self, stage: Stage) -> Spool:
        return Spool(stage.path / _SPOOL, self.shards, self.width)


def _save(saes: list[SAE], paths: list[Path]) -> None:
    for sae, path in zip(saes, paths, strict=True):
        if not path.exists():  # an earlier process may have saved it, whole
            save_sae(sae, path)


def _judge(trained: Trained, index: int, settings: SAESettings) -> None:
    """Adam's steps are bounded, so too high a rate more often leaves a useless SAE than one that is not finite."""
    unexplained = trained.history(index)["loss"][-1]
    dead = float(is_dead(settings, trained.weights(index)).mean())
    name = f"The SAE of {TRAINED_POINTS[index]}"
    if trained.diverged(index) or unexplained >= 1:
        raise SAEDiverged(
            f"{name} diverged: it rebuilds the activations no better than their mean does. "
            "Lower sae_learning_rate, and pass --overwrite."
        )
    _log.info("%s leaves %.3f of its training variance unexplained, with %.0f%% dead.", name, unexplained, 100 * dead)
    if dead > _MANY_DEAD:
        _log.warning("%s has many dead latents. Lower sae_learning_rate or sae_expansion, or raise sae_epochs.", name)


def _require_text(settings: SAESettings, width: int, tokens: int) -> None:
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


def require_memory_for_saes(settings: SAESettings, width: int, remedy: str, working_bytes: int = 0) -> None:
    """Without `working_bytes` this counts their state alone, which is known before any text is read."""
    needed = len(TRAINED_POINTS) * _state_bytes(settings, width) + working_bytes
    require_memory(needed, f"Training two SAEs of {settings.sae_expansion * width:,} latents", remedy)


def _require_host_memory(settings: SAESettings, width: int, shards: Shards) -> None:
    each = _state_bytes(settings, width) + _step_bytes(settings, width)
    working_bytes = len(TRAINED_POINTS) * each + _SHARDS_HELD * shards.tokens * token_bytes(width)
    require_memory_for_saes(settings, width, _SHRINK, working_bytes)


def _require_budget(settings: SAESettings, width: int, shards: Shards, memory_budget: float | None) -> None:
    """A lower bound. The engine knows the exact need, but only after the model has read the text."""
    needed = _step_bytes(settings, width) + shards.tokens * token_bytes(width)
    if needed > (budget := resolve_budget(memory_budget)):
        raise InputError(
            f"Training an SAE takes at least {format_bytes(needed)}, over the memory budget of "
            f"{format_bytes(budget)}. Raise the budget, or lower sae_expansion or sae_batch_size."
        )


def _require_disk(settings: SAESettings, spool: Spool) -> None:
    activations = (spool.tokens - spool.written_tokens()) * token_bytes(spool.width)
    checkpoints = 3 * len(TRAINED_POINTS) * _state_bytes(settings, spool.width)  # two are kept while a third is written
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
    tokens = settings.sae_batch_size // (count if count > len(TRAINED_POINTS) else 1)  # fewer devices take an SAE each
    return state + state // _STATE_COPIES + tokens * settings.sae_expansion * width * 4
