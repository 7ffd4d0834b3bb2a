"""The stage that trains one seed's SAEs, and saves them beside its transformer."""

import dataclasses
import logging
from pathlib import Path

from jaxbil.errors import InputError
from jaxbil.language.circuits.eigenpairs import seed_stages
from jaxbil.language.model.loading import save_transformer
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.loading import load_sae, save_sae
from jaxbil.language.saes.sae import SAE
from jaxbil.language.training import saes_sae_task
from jaxbil.language.training.config import LanguageConfig
from jaxbil.language.training.inputs import Inputs, sae_texts
from jaxbil.runtime import hosts
from jaxbil.storage.workspace import Workspace
from jaxbil.sweep.engine import train_stage
from jaxbil.sweep.task import grid

_log = logging.getLogger(__name__)

_INPUT = saes_sae_task.POINTS.index("mlp-in")
_OUTPUT = saes_sae_task.POINTS.index("mlp-out")
_EARLY_VERSIONS = len(saes_sae_task.KEPT_SIXTEENTHS) - 1
_FOLDERS = ("sae-in", *(f"sae-out-v{version}" for version in range(_EARLY_VERSIONS)), "sae-out")


@dataclasses.dataclass(frozen=True)
class SeedSAEs:
    """`versions` are the output SAE as it trained. The last is the finished one."""

    sae_in: SAE
    versions: list[SAE]


def models_folder(workspace: Workspace, seed: int) -> Path:
    return workspace.folder.models / f"seed-{seed}"


def save_once(model: Transformer | SAE, folder: Path) -> None:
    if not folder.exists():  # an earlier process may have saved it, whole
        save_sae(model, folder) if isinstance(model, SAE) else save_transformer(model, folder)


def train_saes(config: LanguageConfig, inputs: Inputs, lm: Transformer, seed: int, workspace: Workspace) -> None:
    """On all hosts, unless the run's models have them already."""
    folders = _folders(workspace, seed)
    if hosts.from_lead(lambda: all(folder.exists() for folder in folders)):
        return
    saes = _train(config, inputs, lm, seed, workspace)

    def save() -> None:
        for sae, folder in zip(saes, folders, strict=True):
            save_once(sae, folder)

    hosts.from_lead(save)


def saved_saes(workspace: Workspace, seed: int) -> SeedSAEs:
    """They are always read from the run's models, so that those that are analysed are those that are saved."""
    sae_in, *versions = map(load_sae, _folders(workspace, seed))
    return SeedSAEs(sae_in, versions)


def _folders(workspace: Workspace, seed: int) -> list[Path]:
    return [models_folder(workspace, seed) / name for name in _FOLDERS]


def _train(config: LanguageConfig, inputs: Inputs, lm: Transformer, seed: int, workspace: Workspace) -> list[SAE]:
    """The input SAE, then each version of the output SAE."""
    _log.info("SAEs around layer %d, seed %d", config.sae_layer, seed)
    texts = sae_texts(config, inputs.corpus, inputs.tokenizer)
    activations = saes_sae_task.Activations(lm, config.sae_layer, texts, inputs.sae_tokens)
    trained = train_stage(
        seed_stages(workspace.stages, seed) / "saes" / "checkpoint",  # where format 1 has it
        saes_sae_task.make_task(config, activations.unit.shape[1]),
        grid(seed=[seed], point=[_INPUT, _OUTPUT]),
        activations.unit,
        check_data=False,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )
    if trained.diverged(_INPUT) or trained.diverged(_OUTPUT):
        raise InputError(f"An SAE of seed {seed} diverged. Lower sae_learning_rate, and pass --overwrite.")

    saes = [saes_sae_task.build(config, trained.weights(_INPUT), activations, _INPUT)]
    kept = trained.kept(_OUTPUT)
    for version in range(len(saes_sae_task.KEPT_SIXTEENTHS)):
        weights = {name: stack[version] for name, stack in kept.items()}
        saes.append(saes_sae_task.build(config, weights, activations, _OUTPUT))
    return saes
