"""The stages of `jaxbil circuits`."""

from typing import Any

import pandas as pd

from jaxbil.errors import ConfigError
from jaxbil.language.circuits import memory, migration
from jaxbil.language.circuits.claims import judge
from jaxbil.language.circuits.config import FEATURES_FILE, CircuitsConfig
from jaxbil.language.circuits.describe import checked_request, describe_layer
from jaxbil.language.circuits.eigenpairs import output_stages
from jaxbil.language.circuits.pipeline import measure_fit, measure_layer
from jaxbil.language.circuits.preparation import load_sides, plan_training, sae_weights, trained_site
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.statistics import checked_ranks
from jaxbil.language.circuits.text import analysed_text
from jaxbil.language.model.transformer import checked_layer, parts_of
from jaxbil.language.quadratic.fit import TOKENIZING, model_fingerprints
from jaxbil.language.quadratic.stored import counted_otherwise, load_for_a_run, refuse_earlier_fit
from jaxbil.language.text.documents import Distinct
from jaxbil.language.text.files import documents, text_files
from jaxbil.language.text.tokens import FrameWatch
from jaxbil.runtime import hosts
from jaxbil.storage.folder import RunFolder
from jaxbil.storage.workspace import Workspace
from jaxbil.study import steps
from jaxbil.study.models import EXTERNAL, StoredModel
from jaxbil.study.steps import Findings, Work


def run(config: CircuitsConfig, workspace: Workspace) -> Findings:
    _check_without_model(config)
    lm = load_for_a_run(config.model, workspace.memory_budget, config.scale_attn)
    layer = checked_layer(lm, config.layer)
    sides = load_sides(lm, config, workspace.memory_budget)
    ranks = checked_ranks(config.ranks, lm.config.d_model)
    request = checked_request(lm, layer, sides.features, config)
    training = plan_training(lm, config, workspace)
    saes = sae_weights(sides, lm.config.d_model, workspace.memory_budget)
    sizes = memory.Sizes(parts_of(lm), saes, sides.features, ranks, training.context, training.has_fit)
    budget = memory.checked_budget(sizes, workspace.memory_budget)
    frames = FrameWatch(lm.tokenizer)
    distinct = Distinct(lm.tokenizer, training.context, seen=training.hashes)
    text, data_facts = analysed_text(
        lambda: documents(config.dataset, config.encoding), config.dataset, distinct, config.documents, frames.watch
    )

    fingerprints = {
        "data_fingerprint": data_facts["fingerprint"],
        **model_fingerprints(lm),
        **sides.fingerprints,
        **training.fingerprints(),
    }
    # Format 1 counted such a token twice, so its stages must not be reused for this text.
    framing = {"text_spells_bos_or_eos": True} if frames.seen else {}
    outputs = [FEATURES_FILE, workspace.folder.models.name] if config.train_saes else [FEATURES_FILE]

    def check_earlier_run(folder: RunFolder, is_this_run: bool) -> None:
        if training.has_fit:
            refuse_earlier_fit(folder, is_this_run)
        elif is_this_run and not migration.counts_alike(folder.stages, lm, layer, training.context, text):
            raise counted_otherwise(folder)

    # An earlier run that passes that check was tokenized alike, as far as anything that it stored can tell.
    unrecorded = {TOKENIZING: fingerprints[TOKENIZING]}
    steps.claim(workspace, config, fingerprints | framing, outputs, if_absent=unrecorded, check=check_earlier_run)

    site = trained_site(lm, config, sides, training, workspace)
    fit_columns = measure_fit(site, text, workspace.stages)
    stages = output_stages(workspace.stages, fingerprints)
    measured = measure_layer(
        site, ranks, text, stages, workspace.progress, explore=config.explore, memory_budget=budget
    )
    device_count = len(hosts.visible())
    steps.go_on_alone(workspace)
    analysis = describe_layer(measured, request, text, fingerprints["weights_fingerprint"], workspace.progress)

    return Findings(
        table=pd.DataFrame([{"model": config.model, **measured.row(), **fit_columns}]),
        models=[StoredModel(EXTERNAL)],
        record=analysis,
        data_facts=data_facts,
        model_facts=_model_facts(site),
        # With a fit, r includes a refitted linear term, and is not the r of the reproduction study's claims.
        claims=judge([analysis], config.sae_out or "") if site.fit is None else [],
        work=Work(steps=text.documents, resumed_from_step=measured.resumed_from, devices=device_count),
    )


def _check_without_model(config: CircuitsConfig) -> None:
    """These come before a long download."""
    if not config.dataset:
        raise ConfigError("Give the text to analyse, as in --config.dataset=stories.jsonl.")
    check_choice(config)
    for text in filter(None, (config.dataset, config.train_text)):
        text_files(text)


def _model_facts(site: Site) -> dict[str, Any]:
    dictionary = site.outputs.dictionary
    is_transcoder = dictionary is not None and dictionary.config.transcoder
    return {"kind": EXTERNAL, "warnings": site.warnings, **({"transcoder": True} if is_transcoder else {})}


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
