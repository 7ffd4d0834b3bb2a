"""The stages of `jaxbil circuits`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import pandas as pd

from jaxbil import devices
from jaxbil.analysis.circuits.ranks import checked_ranks
from jaxbil.analysis.circuits.site import Site
from jaxbil.convert.transformer import load_transformer
from jaxbil.data.sampling import unseen
from jaxbil.data.text import documents, survey, text_files
from jaxbil.errors import ConfigError, DataError
from jaxbil.experiments import steps
from jaxbil.experiments.circuits import format_1
from jaxbil.experiments.circuits.claims import judge
from jaxbil.experiments.circuits.config import FEATURES_FILE, CircuitsConfig
from jaxbil.experiments.circuits.describe import describe_layer
from jaxbil.experiments.circuits.measure import measure_fit, measure_layer
from jaxbil.experiments.circuits.request import checked_request
from jaxbil.experiments.circuits.sides import check_choice, load_sides
from jaxbil.experiments.circuits.spectra import check_size, output_stages
from jaxbil.experiments.circuits.text import AnalysedText
from jaxbil.experiments.circuits.training import Training, plan_training, trained_site
from jaxbil.experiments.findings import Findings, Work
from jaxbil.experiments.quadratic.stored import model_fingerprints
from jaxbil.lm.transformer import checked_layer
from jaxbil.runs.models import EXTERNAL, StoredModel
from jaxbil.tokenizing import FrameWatch
from jaxbil.workspace.writer import Workspace


def run(config: CircuitsConfig, workspace: Workspace) -> Findings:
    _check_without_model(config)
    lm = load_transformer(config.model, scale_attn=config.scale_attn)
    layer = checked_layer(lm, config.layer)
    sides = load_sides(lm, config)
    ranks = checked_ranks(config.ranks, lm.config.d_model)
    check_size(sides.features, ranks[-1], lm.config.d_model)
    request = checked_request(lm, layer, sides.features, config)
    training = plan_training(lm, config, workspace)
    frames = FrameWatch(lm.tokenizer)
    text, data_facts = _analysed_text(config, training, frames)

    fingerprints = {
        "data_fingerprint": data_facts["fingerprint"],
        **model_fingerprints(lm),
        **sides.fingerprints,
        **training.fingerprints(),
    }
    # Format 1 counted such a token twice, so its stages must not be reused for this text.
    framing = {"text_spells_bos_or_eos": True} if frames.seen else {}
    outputs = [FEATURES_FILE, workspace.folder.models.name] if config.train_saes else [FEATURES_FILE]
    steps.claim(workspace, config, {**fingerprints, **framing}, outputs=outputs)
    format_1.adopt_stages(workspace)

    site = trained_site(lm, config, sides, training, workspace)
    fit_columns = measure_fit(site, text, workspace.stages)
    stages = output_stages(workspace.stages, fingerprints)
    measured = measure_layer(site, ranks, text, stages, workspace.progress, explore=config.explore)
    analysis = describe_layer(measured, request, text, fingerprints["weights_fingerprint"], workspace.progress)

    return Findings(
        table=pd.DataFrame([{"model": config.model, **measured.row(), **fit_columns}]),
        models=[StoredModel(EXTERNAL)],
        record=analysis,
        data_facts=data_facts,
        model_facts=_model_facts(site),
        # With a fit, r includes a refitted linear term, and is not the r that the study's claims are about.
        claims=judge([analysis], config.sae_out or "") if site.fit is None else [],
        work=Work(steps=text.documents, resumed_from_step=measured.resumed_from, devices=jax.local_device_count()),
    )


def _check_without_model(config: CircuitsConfig) -> None:
    """These come before a long download."""
    if devices.several_hosts():
        raise ConfigError("The circuit analysis uses the devices of one host. Start it as a single process.")
    if not config.dataset:
        raise ConfigError("Give the text to analyse, as in --config.dataset=stories.jsonl.")
    check_choice(config)
    for text in filter(None, (config.dataset, config.train_text)):
        text_files(text)


def _analysed_text(
    config: CircuitsConfig, training: Training, frames: FrameWatch
) -> tuple[AnalysedText, dict[str, Any]]:
    """The documents that nothing was fitted or trained on, and what a run records of them."""
    lots = training.lots

    def stream() -> Iterator[str]:
        texts = documents(config.dataset)
        return itertools.islice(unseen(texts, lots) if len(lots) else texts, config.documents)

    if len(lots) and next(stream(), None) is None:
        raise DataError(f"{config.dataset} has no document that is new to the fit and the SAEs. Give another --text.")
    facts = survey(frames.watch(stream()), config.dataset)
    return AnalysedText(stream, facts["documents"]), facts


def _model_facts(site: Site) -> dict[str, Any]:
    dictionary = site.outputs.dictionary
    is_transcoder = dictionary is not None and dictionary.config.transcoder
    return {"kind": EXTERNAL, "warnings": site.warnings, **({"transcoder": True} if is_transcoder else {})}
