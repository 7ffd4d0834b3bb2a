"""The language study's stages: tokenizer, transformers, and for each seed its SAEs and their circuits."""

import dataclasses
import functools
import logging
from typing import Any

import pandas as pd

from jaxbil import sweep
from jaxbil.errors import InputError
from jaxbil.language.circuits.claims import judge
from jaxbil.language.circuits.config import FEATURES_FILE
from jaxbil.language.circuits.describe import describe_layer
from jaxbil.language.circuits.describe_request import checked_request
from jaxbil.language.circuits.eigenpairs import seed_stages
from jaxbil.language.circuits.migration import counts_alike, is_counted_by_size
from jaxbil.language.circuits.pipeline import measure_layer
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics_ranks import checked_ranks
from jaxbil.language.model.loading import load_transformer
from jaxbil.language.quadratic.fit import weights_fingerprint
from jaxbil.language.quadratic.stored import counted_otherwise
from jaxbil.language.training import migration, negation_negation, study_measure, task
from jaxbil.language.training.config import LanguageConfig
from jaxbil.language.training.inputs import Inputs, prepare
from jaxbil.language.training.negation import NegationCheck, check_negation
from jaxbil.language.training.saes import models_folder, save_once, saved_saes, train_saes
from jaxbil.language.training.study_record import LanguageAnalysis
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import StoredModel
from jaxbil.study.steps_findings import Findings, Work

_log = logging.getLogger(__name__)

_TRANSFORMER = "transformer"  # its kind of model, and its folder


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
    steps.claim(workspace, config, {"data_fingerprint": inputs.data_facts["fingerprint"]}, outputs, check=check)

    _log.info("A transformer on %s tokens of %s", f"{inputs.train_rows.size:,}", config.dataset)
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

    migration.adopt_stages(workspace)
    shown = finished[0]
    seeds = {index: _run_seed(config, inputs, trained, index, workspace, shown=index == shown) for index in finished}

    rows = []
    for index, seed in enumerate(config.seeds):
        measures = seeds[index].row if index in seeds else {}
        rows.append({"seed": seed, **measures, "diverged": index not in seeds})
    return Findings(
        table=pd.DataFrame(rows),
        models=[_stored_transformer(workspace, seed) for seed in config.seeds],
        record=seeds[shown].record,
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
    is_generated = stored.get("dataset") == config.dataset == negation_negation.NAME
    if is_generated and stored["data_fingerprint"] != inputs.data_facts["fingerprint"]:  # it held nothing out
        raise counted_otherwise(folder)
    for seed in config.seeds if is_this_run else ():
        stages = seed_stages(folder.stages, seed)
        if not is_counted_by_size(stages):
            lm = load_transformer(models_folder(workspace, seed) / _TRANSFORMER)
            if not counts_alike(stages, lm, config.sae_layer, config.context, inputs.analysed):
                raise counted_otherwise(folder)


def _make_models(
    config: LanguageConfig, inputs: Inputs, trained: sweep.Trained, index: int, workspace: Workspace
) -> None:
    """Save one seed's transformer, and train its SAEs."""
    seed = config.seeds[index]
    lm = task.build(inputs.shape, trained.weights(index), inputs.tokenizer)
    hosts.from_lead(lambda: save_once(lm, models_folder(workspace, seed) / _TRANSFORMER))
    train_saes(config, inputs, lm, seed, workspace)


def _run_seed(
    config: LanguageConfig, inputs: Inputs, trained: sweep.Trained, index: int, workspace: Workspace, *, shown: bool
) -> _SeedFindings:
    """The analysis of one seed. What only the page needs is left out unless the seed is `shown`."""
    seed = config.seeds[index]
    stages = seed_stages(workspace.stages, seed)
    text = inputs.analysed

    lm = task.build(inputs.shape, trained.weights(index), inputs.tokenizer)
    saes = saved_saes(workspace, seed)

    site = Site(lm, config.sae_layer, saes.versions[-1], saes.sae_in, None)
    ranks = checked_ranks(config.ranks, config.width)
    explore = config.explore and shown
    measured = measure_layer(
        site, ranks, text, stages, workspace.progress, explore=explore, memory_budget=workspace.memory_budget
    )
    validation = (stages / study_measure.LOSS_STAGE).once(
        study_measure.ValidationLoss, lambda: study_measure.validation_loss(lm, inputs.valid_rows, config.batch_size)
    )
    row = {**measured.row(), "loss": float(validation.loss)}

    request = checked_request(lm, site.layer, site.form.n_outputs, config if shown else config.replace(ablations=0))
    negation_table = None
    if config.dataset == negation_negation.NAME:
        check = (stages / "negation").once(NegationCheck, lambda: check_negation(site, saes.versions[-1]))
        request.features.extend((feature, "negation x sentiment") for feature in check.found.tolist())
        row.update(check.row())
        negation_table = check.table()
    circuits = describe_layer(measured, request, text, weights_fingerprint(lm), workspace.progress)
    if not shown:
        return _SeedFindings(row, circuits, None)

    training = (stages / study_measure.SAE_TRAINING_STAGE).once(
        study_measure.SAETraining, lambda: study_measure.sae_training(measured, saes.versions[:-1], text)
    )
    record = LanguageAnalysis(
        circuits=circuits, history=trained.history(index), sae_training=training.sae_training, negation=negation_table
    )
    return _SeedFindings(row, circuits, record)


def _stored_transformer(workspace: Workspace, seed: int) -> StoredModel:
    """A seed that diverged has no such folder."""
    folder = models_folder(workspace, seed) / _TRANSFORMER
    return StoredModel(_TRANSFORMER, folder=folder.relative_to(workspace.path).as_posix())
