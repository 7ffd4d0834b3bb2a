"""The stage that trains SAEs of one MLP's input and output, and saves them as models.

All hosts call it together. Only the lead has the activations on disk, and it sends the others each epoch's.
"""

import dataclasses
import logging
from pathlib import Path

from jaxbil.errors import ConfigError, InputError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes import activations_activations, training_limits
from jaxbil.language.saes.activations import Shards, Spool
from jaxbil.language.saes.activations_scaling import Scaling
from jaxbil.language.saes.config import SAESettings
from jaxbil.language.saes.loading import load_sae, save_sae
from jaxbil.language.saes.sae import SAE
from jaxbil.language.saes.task import is_dead, make_task
from jaxbil.language.saes.task_weights import POINTS, as_sae
from jaxbil.language.text.documents import Sample
from jaxbil.runtime import hosts
from jaxbil.storage.stage import Stage
from jaxbil.sweep.engine import Trained, train_stage

_log = logging.getLogger(__name__)

_FOLDERS = ("sae-in", "sae-out")  # in the order of POINTS
_SPOOL = "activations"
_TRAINING = "training"
_MANY_DEAD = 0.3


@dataclasses.dataclass(frozen=True)
class TrainedSAEs:
    sae_in: SAE
    sae_out: SAE


def check_sae_settings(settings: SAESettings, width: int, tokens: int, stage: Stage | None = None) -> None:
    """Refuse what cannot train on that many `tokens`. Given the `stage`, this checks the room on its disk too."""
    latents = settings.sae_expansion * width
    if settings.sae_k > latents:
        raise ConfigError(f"sae_k is {settings.sae_k}, but the SAEs have {latents} latents. Lower it.")
    training_limits.require_text(settings, width, min(tokens, settings.sae_tokens))
    training_limits.require_host_memory(settings, width, _shards(settings, tokens))
    # Once training has a checkpoint, the activations are on disk already, or needed no more.
    if stage is not None and not hosts.from_lead((stage / _TRAINING).path.exists):
        spool = Spool(stage.path / _SPOOL, _shards(settings, tokens), width)
        hosts.from_lead(lambda: training_limits.require_disk(settings, spool))


def trained_saes(
    lm: Transformer,
    layer: int,
    sample: Sample,
    settings: SAESettings,
    stage: Stage,
    folder: Path,
    *,
    memory_budget: float | None,
    progress: bool,
) -> TrainedSAEs:
    """They are always read from `folder`, so that those that are analysed are those that are saved."""
    width = lm.config.d_model
    check_sae_settings(settings, width, sample.tokens, stage)
    spool = Spool(stage.path / _SPOOL, _shards(settings, sample.tokens), width)
    training_limits.require_budget(settings, width, spool.shards, memory_budget)
    stage.begin()

    paths = [folder / name for name in _FOLDERS]
    if not hosts.from_lead(lambda: all(path.exists() for path in paths)):
        _log.info("Training SAEs around layer %d on %s tokens.", layer, f"{spool.tokens:,}")
        activations_activations.fill(spool, lm, layer, sample.rows(), progress)
        saes = train_on(spool, layer, settings, stage / _TRAINING, memory_budget=memory_budget, progress=progress)
        hosts.from_lead(lambda: _save(saes, paths))
    hosts.from_lead(spool.remove)
    return hosts.from_lead(lambda: TrainedSAEs(*map(load_sae, paths)))


def train_on(
    spool: Spool, layer: int, settings: SAESettings, stage: Stage | None, *, memory_budget: float | None, progress: bool
) -> list[SAE]:
    """An SAE for each of the points of a full spool."""
    scaling = hosts.from_lead(lambda: Scaling.of(spool.shard(0)))
    trained = train_stage(
        stage,
        make_task(settings, spool.width, spool.shards),
        [{"seed": index, "point": index} for index in range(len(POINTS))],  # members of one seed would share one core
        lambda epoch: hosts.from_lead(lambda: scaling(spool.shard(epoch % spool.shards.count))),
        check_data=False,
        memory_budget=memory_budget,
        progress=progress,
    )
    saes = []
    for index, point in enumerate(POINTS):
        _judge(trained, index, settings)
        weights = trained.weights(index)
        saes.append(
            as_sae(weights, scaling.mean[index], scaling.scale[index], k=settings.sae_k, point=point, layer=layer)
        )
    return saes


def _save(saes: list[SAE], paths: list[Path]) -> None:
    for sae, path in zip(saes, paths, strict=True):
        if not path.exists():  # an earlier process may have saved it, whole
            save_sae(sae, path)


def _shards(settings: SAESettings, tokens: int) -> Shards:
    return Shards.of(min(tokens, settings.sae_tokens), settings.sae_batch_size)


def _judge(trained: Trained, index: int, settings: SAESettings) -> None:
    """Adam's steps are bounded, so too high a rate more often leaves a useless SAE than one that is not finite."""
    unexplained = trained.history(index)["loss"][-1]
    dead = float(is_dead(settings, trained.weights(index)).mean())
    name = f"The SAE of {POINTS[index]}"
    if trained.diverged(index) or unexplained >= 1:
        raise InputError(
            f"{name} diverged: it rebuilds the activations no better than their mean does. "
            "Lower sae_learning_rate, and pass --overwrite."
        )
    _log.info("%s leaves %.3f of its training variance unexplained, with %.0f%% dead.", name, unexplained, 100 * dead)
    if dead > _MANY_DEAD:
        _log.warning("%s has many dead latents. Lower sae_learning_rate or sae_expansion, or raise sae_epochs.", name)
