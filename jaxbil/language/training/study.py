"""The language study's stages: tokenizer, transformers, and for each seed its SAEs and their circuits."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxbil import sweep
from jaxbil.errors import InputError
from jaxbil.language import earlier_rules
from jaxbil.language.circuits.claims import judge
from jaxbil.language.circuits.columns import checked_ranks, r_column
from jaxbil.language.circuits.config import FEATURES_FILE
from jaxbil.language.circuits.describe import describe_layer
from jaxbil.language.circuits.eigenpairs import seed_stages
from jaxbil.language.circuits.pipeline import Measurements, Pipeline
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.request import checked_request
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.model.fingerprints import weights_fingerprint
from jaxbil.language.model.loading import load_transformer, save_transformer
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE
from jaxbil.language.training import negation, task
from jaxbil.language.training.config import LanguageConfig
from jaxbil.language.training.inputs import Inputs, prepare
from jaxbil.language.training.negation import NegationCheck, check_negation
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings, Work

_log = logging.getLogger(__name__)

_TRANSFORMER = "transformer"  # its kind of model, and its folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageAnalysis:
    """All of it is of the first seed that did not diverge. `negation` is None on any but the generated corpus."""

    circuits: CircuitAnalysis
    history: dict[str, np.ndarray]
    sae_training: pd.DataFrame
    negation: pd.DataFrame | None

    STORED_AS: ClassVar = {"circuits": ""}


@dataclasses.dataclass(frozen=True)
class _SeedFindings:
    """`record` is None for every seed but the one that the page shows."""

    row: dict[str, Any]
    circuits: CircuitAnalysis
    record: LanguageAnalysis | None


def run(config: LanguageConfig, workspace: Workspace) -> Findings:
    inputs = prepare(config)
    outputs = [FEATURES_FILE, workspace.folder.models.name]
    check = functools.partial(_check_earlier_run, config, inputs, workspace)
    steps.lock_folder(workspace, config, {"data_fingerprint": inputs.data_facts["fingerprint"]}, outputs, check=check)

    _log.info("A transformer on %s tokens of %s", f"{inputs.train_rows.size:,}", inputs.data_facts["name"])
    rows_of_tokens = (inputs.train_rows, inputs.valid_rows)
    # The tokenizer is trained anew each time, so the text's fingerprint does not settle the tokens.
    members = sweep.grid(seed=config.seeds)
    trained = steps.train(workspace, inputs.task, members, rows_of_tokens, check_data=True, stay_together=True)
    finished = [index for index in range(len(config.seeds)) if not trained.diverged(index)]
    if not finished:
        raise InputError("Every transformer diverged. Lower learning_rate, and pass --overwrite.")

    for index in finished:
        _make_models(config, inputs, trained, index, workspace)
    steps.go_on_alone(workspace)

    on_page = finished[0]
    seeds = {index: _analyse(config, inputs, trained, index, workspace, on_page=index == on_page) for index in finished}

    rows = []
    for index, seed in enumerate(config.seeds):
        measures = seeds[index].row if index in seeds else {}
        rows.append({"seed": seed, **measures, "diverged": index not in seeds})
    return Findings(
        table=pd.DataFrame(rows),
        models=[_stored_transformer(workspace, seed) for seed in config.seeds],
        record=seeds[on_page].record,
        data_facts=inputs.data_facts,
        model_facts={"kind": _TRANSFORMER},
        claims=judge([found.circuits for found in seeds.values()]),
        work=Work.of(trained),
    )


def _check_earlier_run(
    config: LanguageConfig, inputs: Inputs, workspace: Workspace, folder: RunFolder, is_this_run: bool
) -> None:
    """Refuse to go on with a run in which an earlier jaxbil counted other tokens."""
    stored = folder.read_config().values
    is_generated = stored.get("dataset") == config.dataset == negation.NAME
    if is_generated and stored["data_fingerprint"] != inputs.data_facts["fingerprint"]:  # it held nothing out
        raise earlier_rules.refusal(folder)
    for seed in config.seeds if is_this_run else ():
        stages = seed_stages(folder.stages, seed)
        if earlier_rules.may_differ(stages):
            lm = load_transformer(_models_folder(workspace, seed) / _TRANSFORMER)
            earlier_rules.check_exact(folder, stages, lm, config.sae_layer, config.context, inputs.analysed.stream)


def _make_models(
    config: LanguageConfig, inputs: Inputs, trained: sweep.Trained, index: int, workspace: Workspace
) -> None:
    """Save one seed's transformer, and train its SAEs."""
    seed = config.seeds[index]
    lm = task.build(inputs.shape, trained.weights(index), inputs.tokenizer)
    folder = _models_folder(workspace, seed)

    def save() -> None:
        if not (folder / _TRANSFORMER).exists():  # an earlier process may have saved it, whole
            save_transformer(lm, folder / _TRANSFORMER)

    hosts.from_lead(save)
    inputs.sae_trainer.run(
        lm,
        config.sae_layer,
        inputs.sae_text,
        seed_stages(workspace.stages, seed) / "saes",
        folder,
        seed=seed,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )


def _models_folder(workspace: Workspace, seed: int) -> Path:
    return workspace.folder.models / f"seed-{seed}"


def _analyse(
    config: LanguageConfig, inputs: Inputs, trained: sweep.Trained, index: int, workspace: Workspace, *, on_page: bool
) -> _SeedFindings:
    """What only the page needs is left out unless the seed is the one `on_page`."""
    seed = config.seeds[index]
    lm = task.build(inputs.shape, trained.weights(index), inputs.tokenizer)
    saes = inputs.sae_trainer.saved(_models_folder(workspace, seed))
    stages = seed_stages(workspace.stages, seed)
    text = inputs.analysed
    site = Site(lm, config.sae_layer, saes.sae_out, saes.sae_in)
    ranks = checked_ranks(config.ranks, config.width)
    pipeline = Pipeline(site, text, SharedStages(stages, workspace.progress), workspace.memory_budget)
    measured = pipeline.run(ranks, explore=config.explore and on_page)
    validation = (stages / "loss").once(
        ValidationLoss, lambda: validation_loss(lm, inputs.valid_rows, config.batch_size)
    )
    row = {**measured.row, "loss": float(validation.loss)}

    request = checked_request(lm, site.layer, site.form.n_outputs, config if on_page else config.replace(ablations=0))
    negation_table = None
    if config.dataset == negation.NAME:
        check = (stages / "negation").once(NegationCheck, lambda: check_negation(site, saes.sae_out))
        request.features.extend((feature, "negation x sentiment") for feature in check.found.tolist())
        row.update(check.row())
        negation_table = check.table()
    circuits = describe_layer(measured, request, weights_fingerprint(lm), workspace.progress)
    if not on_page:
        return _SeedFindings(row, circuits, None)

    training = (stages / "sae-training").once(
        SAETraining, lambda: sae_training(measured, saes.earlier, text, workspace.progress)
    )
    record = LanguageAnalysis(
        circuits=circuits, history=trained.history(index), sae_training=training.sae_training, negation=negation_table
    )
    return _SeedFindings(row, circuits, record)


def _stored_transformer(workspace: Workspace, seed: int) -> StoredModel:
    """A seed that diverged has no such folder."""
    folder = _models_folder(workspace, seed) / _TRANSFORMER
    return StoredModel(_TRANSFORMER, folder=folder.relative_to(workspace.path).as_posix())


@dataclasses.dataclass(frozen=True)
class ValidationLoss:
    loss: float


@dataclasses.dataclass(frozen=True)
class SAETraining:
    """A row for each feature and `version` of the output SAE, with that version's `unexplained` variance."""

    sae_training: pd.DataFrame


def validation_loss(lm: Transformer, rows: np.ndarray, batch_size: int) -> ValidationLoss:
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    losses = [lm.loss(batch, np.ones_like(batch)) for batch in batches]
    return ValidationLoss(float(np.average(losses, weights=[len(batch) for batch in batches])))


def sae_training(measured: Measurements, earlier: Sequence[SAE], text: AnalysedText, progress: bool) -> SAETraining:
    """The `earlier` versions of the output SAE, then the finished one, which is `measured` already."""
    site = measured.evidence.site
    results = []
    for sae in earlier:
        with SharedStages.in_memory(progress) as stages:
            pipeline = Pipeline(Site(site.lm, site.layer, sae), text, stages)
            eigenpairs = pipeline.decompose((1, 2))
            results.append(
                (pipeline.read_text(eigenpairs).tally.correlations(eigenpairs), pipeline.check_faithfulness())
            )
    results.append((measured.features, measured.row))
    columns = ["feature", "count", r_column(1), r_column(2)]
    tables = [
        features[columns].assign(version=version, unexplained=checks["unexplained_out"])
        for version, (features, checks) in enumerate(results)
    ]
    return SAETraining(pd.concat(tables, ignore_index=True))
