"""`jaxbil circuits`: load and check the inputs, fit or train what is missing, run the pipeline, and describe."""

import pandas as pd

from jaxbil.language import earlier_rules
from jaxbil.language.circuits import estimate
from jaxbil.language.circuits.attributed import with_attribution
from jaxbil.language.circuits.claims import judge
from jaxbil.language.circuits.config import FEATURES_FILE, CircuitsConfig
from jaxbil.language.circuits.describe import describe_layer
from jaxbil.language.circuits.outputs import TranscoderFeatures
from jaxbil.language.circuits.pipeline import Pipeline
from jaxbil.language.circuits.preparation import Inputs, prepare, trained_site
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.language.model.fingerprints import TOKENIZING
from jaxbil.runtime.backends import product_type
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import EXTERNAL, StoredModel
from jaxbil.study.steps import Findings, Work


def run(config: CircuitsConfig, workspace: Workspace) -> Findings:
    config, attributed = with_attribution(config, workspace.folder)
    inputs = prepare(config, workspace, attributed)
    _lock_folder(config, inputs, workspace)
    stages = SharedStages(workspace.stages, workspace.progress)
    estimate.announce(config, inputs, stages.host_count, is_resumed=bool(workspace.stages.names()))
    site = trained_site(config, inputs, workspace)
    pipeline = Pipeline(site, inputs.text, stages, inputs.memory_budget, inputs.positions, config.precision)
    measured = pipeline.run(inputs.ranks, explore=config.explore)

    device_count = steps.go_on_alone(workspace)
    weights = inputs.fingerprints["weights_fingerprint"]
    analysis = describe_layer(measured, inputs.request, weights, workspace.progress, attributed and attributed.record)
    is_transcoder = {"transcoder": True} if isinstance(site.outputs, TranscoderFeatures) else {}
    return Findings(
        table=pd.DataFrame([{"model": config.model, **measured.row}]),
        models=[StoredModel(EXTERNAL)],
        record=analysis,
        data_facts=inputs.data_facts,
        model_facts={"kind": EXTERNAL, "warnings": site.warnings, **is_transcoder},
        # With a fit, r includes a refitted linear term, and is not the r of the reproduction study's claims.
        # Nor are those about chosen positions.
        claims=[] if analysis.is_fitted or analysis.positions is not None else judge([analysis], config.sae_out or ""),
        work=Work(
            steps=measured.text.documents,
            resumed_from_step=measured.resumed_from,
            devices=device_count,
            products=[product_type(inputs.lm.in_bfloat16)],
        ),
    )


def _lock_folder(config: CircuitsConfig, inputs: Inputs, workspace: Workspace) -> None:
    def check_earlier_run(folder: RunFolder, is_this_run: bool) -> None:
        if inputs.training.has_fit:
            earlier_rules.check_fit(folder, is_this_run)
        elif is_this_run and earlier_rules.may_differ(folder.stages):
            context = inputs.training.context
            earlier_rules.check_exact(folder, folder.stages, inputs.lm, inputs.layer, context, inputs.text.stream)

    outputs = [FEATURES_FILE, workspace.folder.models.name] if config.train_saes else [FEATURES_FILE]
    # An earlier run that passes that check was tokenized alike, as far as anything that it stored can tell.
    unrecorded = {TOKENIZING: inputs.fingerprints[TOKENIZING]}
    steps.lock_folder(workspace, config, inputs.fingerprints, outputs, if_absent=unrecorded, check=check_earlier_run)
