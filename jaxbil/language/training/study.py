"""The language study's stages: tokenizer, transformers, and for each its SAEs, any fit, and the circuits."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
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
from jaxbil.language.circuits.eigenpairs import member_folder
from jaxbil.language.circuits.pages.explorer import labelled_features
from jaxbil.language.circuits.pipeline import Measurements, Pipeline
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.request import checked_request
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.circuits.text import AnalysedText
from jaxbil.language.model.fingerprints import weights_fingerprint
from jaxbil.language.model.loading import load_transformer, save_transformer
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.quadratic.fit import FitText, QuadraticFit
from jaxbil.language.quadratic.fitting import fit_layers
from jaxbil.language.saes.sae import SAE
from jaxbil.language.saes.training import SAEDiverged
from jaxbil.language.text.documents import TextSample
from jaxbil.language.training import negation, task
from jaxbil.language.training.config import LanguageConfig
from jaxbil.language.training.inputs import Inputs, prepare
from jaxbil.language.training.negation import NegationCheck, check_negation
from jaxbil.report.page import counted
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.stage import Stage
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import StoredModel
from jaxbil.study.steps import Findings, Work

_log = logging.getLogger(__name__)

_TRANSFORMER = "transformer"  # its kind of model, and its folder


@dataclasses.dataclass(frozen=True)
class TwinRecord:
    """Each row has its `mlp` and `seed`. The `features` are those of each MLP's first analysed seed."""

    curves: pd.DataFrame
    features: pd.DataFrame


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageAnalysis:
    """All but `twins` is of the first member that was analysed: neither it nor its SAEs diverged.

    `negation` is None on any but the generated corpus, and `twins` in a run of one kind of MLP.
    """

    circuits: CircuitAnalysis
    history: dict[str, np.ndarray]
    sae_training: pd.DataFrame
    negation: pd.DataFrame | None
    twins: TwinRecord | None = None

    STORED_AS: ClassVar = {"circuits": ""}


@dataclasses.dataclass(frozen=True)
class _Member:
    """One that did not diverge."""

    mlp: str
    seed: int
    lm: Transformer
    history: dict[str, np.ndarray]

    @property
    def folder(self) -> str:
        return member_folder(self.mlp, self.seed)


@dataclasses.dataclass(frozen=True)
class _MemberFindings:
    """`record` is None for every member but the one that the page shows."""

    row: dict[str, Any]
    circuits: CircuitAnalysis
    record: LanguageAnalysis | None


def run(config: LanguageConfig, workspace: Workspace) -> Findings:
    inputs = prepare(config, workspace.memory_budget)
    outputs = [FEATURES_FILE, workspace.folder.models.name]
    check = functools.partial(_check_earlier_run, config, inputs, workspace)
    steps.lock_folder(workspace, config, {"data_fingerprint": inputs.data_facts["fingerprint"]}, outputs, check=check)

    trained = _train(config, inputs, workspace)
    finished = [index for index in range(len(trained.members)) if not trained.diverged(index)]
    if not finished:
        raise InputError("Every transformer diverged. Lower learning_rate, and pass --overwrite.")

    analysed = []
    for index in finished:
        try:
            _make_models(config, inputs, _member(inputs, trained, index), workspace)
            analysed.append(index)
        except SAEDiverged as error:
            if index == finished[-1] and not analysed:
                raise
            _log.warning("%s This transformer is not analysed.", error)
    steps.go_on_alone(workspace)

    on_page = analysed[0]
    firsts: dict[str, int] = {}  # of each MLP
    found = {}
    for index in analysed:
        member = _member(inputs, trained, index)
        explore = firsts.setdefault(member.mlp, index) == index and config.explore
        found[index] = _analyse(config, inputs, member, workspace, explore=explore, on_page=index == on_page)

    record = found[on_page].record
    assert record is not None
    if len(config.mlp) > 1:
        curves = [
            loss_curve(trained.history(index), config.epochs).assign(**trained.members[index]) for index in finished
        ]
        features = [labelled_features(found[i].circuits).assign(**trained.members[i]) for i in firsts.values()]
        record = dataclasses.replace(record, twins=TwinRecord(pd.concat(curves), pd.concat(features)))
    rows = []
    for index, settings in enumerate(trained.members):
        shape = inputs.twins[settings["mlp"]].shape
        sizes = {"hidden": shape.hidden, "parameters": task.weight_count(shape)}
        row = {**settings, **sizes, **(found[index].row if index in found else {})}
        if index in finished:
            row["loss"] = _loss(config, inputs, _member(inputs, trained, index), workspace)
        rows.append({**row, "diverged": index not in finished})
    # The claims are about eigenpairs of the weights themselves, which only a bilinear MLP has.
    exact = [one.circuits for one in found.values() if not one.circuits.is_fitted]
    return Findings(
        table=pd.DataFrame(rows),
        models=[_stored_transformer(workspace, **settings) for settings in trained.members],
        record=record,
        data_facts=inputs.data_facts,
        model_facts={"kind": _TRANSFORMER},
        claims=judge(exact) if exact else [],
        work=Work.of(trained),
    )


def _check_earlier_run(
    config: LanguageConfig, inputs: Inputs, workspace: Workspace, folder: RunFolder, is_this_run: bool
) -> None:
    """Refuse to go on with a run in which an earlier jaxbil counted other tokens. Its members were all bilinear."""
    stored = folder.read_config().values
    is_generated = stored.get("dataset") == config.dataset == negation.NAME
    if is_generated and stored["data_fingerprint"] != inputs.data_facts["fingerprint"]:  # it held nothing out
        raise earlier_rules.refusal(folder)
    for seed in config.seeds if is_this_run else ():
        name = member_folder(task.BILINEAR, seed)
        stages = folder.stages / name
        if earlier_rules.may_differ(stages):
            lm = load_transformer(workspace.folder.models / name / _TRANSFORMER)
            earlier_rules.check_exact(folder, stages, lm, config.sae_layer, config.context, inputs.analysed.stream)


def _train(config: LanguageConfig, inputs: Inputs, workspace: Workspace) -> sweep.Trained:
    """The engine draws the batches from the seed alone, so the twins of one seed share them."""
    members = sweep.grid(mlp=config.mlp, seed=config.seeds)
    tokens = f"{inputs.train_rows.size:,} tokens of {inputs.data_facts['name']}"
    _log.info("%s on %s", counted(len(members), "transformer"), tokens)
    return steps.train(
        workspace,
        lambda mlp: inputs.twins[mlp].task,
        members,
        (inputs.train_rows, inputs.valid_rows),
        shapes=["mlp"],
        if_absent=lambda saved: {"mlp": task.BILINEAR},
        check_data=True,  # the tokenizer is trained anew, so the text's fingerprint does not settle the tokens
        stay_together=True,
    )


def _member(inputs: Inputs, trained: sweep.Trained, index: int) -> _Member:
    mlp, seed = (trained.members[index][key] for key in ("mlp", "seed"))
    lm = task.build(inputs.twins[mlp].shape, trained.weights(index), inputs.tokenizer)
    return _Member(mlp, seed, lm, trained.history(index))


def _make_models(config: LanguageConfig, inputs: Inputs, member: _Member, workspace: Workspace) -> None:
    """Save its transformer, and train its SAEs."""
    folder = workspace.folder.models / member.folder

    def save() -> None:
        if not (folder / _TRANSFORMER).exists():  # an earlier process may have saved it, whole
            save_transformer(member.lm, folder / _TRANSFORMER)

    hosts.from_lead(save)
    inputs.sae_trainer.run(
        member.lm,
        config.sae_layer,
        inputs.sae_text,
        workspace.stages / member.folder / "saes",
        folder,
        seed=member.seed,
        memory_budget=workspace.memory_budget,
        progress=workspace.progress,
    )


def _analyse(
    config: LanguageConfig, inputs: Inputs, member: _Member, workspace: Workspace, *, explore: bool, on_page: bool
) -> _MemberFindings:
    """What only the page needs is left out unless the member is the one `on_page`."""
    _log.info("Analysing the %s transformer of seed %d.", task.MLPS[member.mlp].title, member.seed)
    lm = member.lm
    saes = inputs.sae_trainer.saved(workspace.folder.models / member.folder)
    stages = workspace.stages / member.folder
    text = inputs.analysed
    fit = _fit(lm, config.sae_layer, inputs.twins[member.mlp].fit_text, stages, workspace.progress)
    site = Site(lm, config.sae_layer, saes.sae_out, saes.sae_in, fit=fit)
    ranks = checked_ranks(config.ranks, config.width)
    pipeline = Pipeline(site, text, SharedStages(stages, workspace.progress), workspace.memory_budget)
    measured = pipeline.run(ranks, explore=explore)
    row = dict(measured.row)

    asked = config if on_page else config.replace(ablations=0, leading=1)
    request = checked_request(lm, site.layer, site.form.n_outputs, asked)
    negation_table = None
    if config.dataset == negation.NAME:
        check = (stages / "negation").once(NegationCheck, lambda: check_negation(site, saes.sae_out))
        request.features.extend((feature, "negation x sentiment") for feature in check.found.tolist())
        row.update(check.row())
        negation_table = check.table()
    circuits = describe_layer(measured, request, weights_fingerprint(lm), workspace.progress)
    if not on_page:
        return _MemberFindings(row, circuits, None)

    training = (stages / "sae-training").once(
        SAETraining, lambda: sae_training(measured, saes.earlier, fit, text, workspace.progress)
    )
    record = LanguageAnalysis(
        circuits=circuits, history=member.history, sae_training=training.sae_training, negation=negation_table
    )
    return _MemberFindings(row, circuits, record)


def _loss(config: LanguageConfig, inputs: Inputs, member: _Member, workspace: Workspace) -> float:
    measure = functools.partial(validation_loss, member.lm, inputs.valid_rows, config.batch_size)
    return float((workspace.stages / member.folder / "loss").once(ValidationLoss, measure).loss)


def _fit(lm: Transformer, layer: int, text: TextSample | None, stages: Stage, progress: bool) -> QuadraticFit | None:
    if text is None:
        return None
    approximation = fit_layers(lm, [layer], text, stages / "fit", progress)[layer]
    return QuadraticFit(lm, layer, approximation, FitText.of(text, lm.config.d_model))


def loss_curve(history: dict[str, np.ndarray], epochs: int) -> pd.DataFrame:
    """The engine's epochs are parts of the config's."""
    table = pd.DataFrame(history)
    return table.assign(epoch=(table.index + 1) * epochs / len(table))


def _stored_transformer(workspace: Workspace, mlp: str, seed: int) -> StoredModel:
    """A member that diverged has no such folder."""
    folder = workspace.folder.models / member_folder(mlp, seed) / _TRANSFORMER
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


def sae_training(
    measured: Measurements, earlier: Sequence[SAE], fit: QuadraticFit | None, text: AnalysedText, progress: bool
) -> SAETraining:
    """The `earlier` versions of the output SAE, then the finished one, which is `measured` already."""
    site = measured.evidence.site
    results = []
    for sae in earlier:
        with SharedStages.in_memory(progress) as stages:
            pipeline = Pipeline(Site(site.lm, site.layer, sae, fit=fit), text, stages)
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
