"""The stages of `jaxbil circuits`."""

import itertools
from collections.abc import Iterator

import jax
import pandas as pd

from jaxbil import devices
from jaxbil.analysis.circuits.ranks import checked_ranks
from jaxbil.analysis.circuits.site import Site
from jaxbil.convert.saes import load_sae
from jaxbil.convert.transformer import load_transformer
from jaxbil.data.text import documents, survey, text_files
from jaxbil.errors import ConfigError
from jaxbil.experiments import steps
from jaxbil.experiments.circuits import format_1
from jaxbil.experiments.circuits.claims import judge
from jaxbil.experiments.circuits.config import FEATURES_FILE, CircuitsConfig
from jaxbil.experiments.circuits.describe import describe_layer, site_fingerprints
from jaxbil.experiments.circuits.measure import measure_layer
from jaxbil.experiments.circuits.request import checked_request
from jaxbil.experiments.circuits.spectra import check_size
from jaxbil.experiments.circuits.text import AnalysedText
from jaxbil.experiments.findings import Findings, Work
from jaxbil.runs.models import EXTERNAL, StoredModel
from jaxbil.tokenizing import FrameWatch
from jaxbil.workspace.writer import Workspace


def run(config: CircuitsConfig, workspace: Workspace) -> Findings:
    if devices.several_hosts():
        raise ConfigError("The circuit analysis uses the devices of one host. Start it as a single process.")
    if not config.dataset:
        raise ConfigError("Give the text to analyse, as in --config.dataset=stories.jsonl.")

    def stream() -> Iterator[str]:
        return itertools.islice(documents(config.dataset), config.documents)

    text_files(config.dataset)  # refuses a missing text before a long download
    site = _load_site(config)
    frames = FrameWatch(site.lm.tokenizer)
    data_facts = survey(frames.watch(stream()), config.dataset)
    text = AnalysedText(stream, data_facts["documents"])
    ranks = checked_ranks(config.ranks, site.form.n_inputs)
    check_size(site.form.n_outputs, ranks[-1], site.form.n_inputs)
    request = checked_request(site, config)

    fingerprints = {"data_fingerprint": data_facts["fingerprint"], **site_fingerprints(site)}
    # Format 1 counted such a token twice, so its stages must not be reused for this text.
    framing = {"text_spells_bos_or_eos": True} if frames.seen else {}
    steps.claim(workspace, config, {**fingerprints, **framing}, outputs=[FEATURES_FILE])
    format_1.adopt_stages(workspace)
    measured = measure_layer(site, ranks, text, workspace.stages, workspace.progress)
    analysis = describe_layer(measured, request, text, fingerprints, workspace.progress)

    return Findings(
        table=pd.DataFrame([{"model": config.model, **measured.row()}]),
        models=[StoredModel(EXTERNAL)],
        record=analysis,
        data_facts=data_facts,
        model_facts={"kind": EXTERNAL, "warnings": site.warnings},
        claims=judge([analysis], config.sae_out),
        work=Work(steps=text.documents, resumed_from_step=measured.resumed_from, devices=jax.local_device_count()),
    )


def _load_site(config: CircuitsConfig) -> Site:
    lm = load_transformer(config.model, scale_attn=config.scale_attn)
    sae_out = load_sae(config.sae_out)
    sae_in = None if config.sae_in is None else load_sae(config.sae_in)
    return Site(lm, config.layer, sae_out, sae_in, config.point_in)
