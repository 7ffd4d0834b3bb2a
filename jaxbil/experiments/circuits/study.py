"""The stages of `jaxbil circuits`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import pandas as pd

from jaxbil import devices
from jaxbil.analysis.circuits.site import Site
from jaxbil.convert.saes import load_sae
from jaxbil.convert.transformer import load_transformer
from jaxbil.data.text import documents, survey
from jaxbil.errors import ConfigError
from jaxbil.experiments.circuits.analyse import Job
from jaxbil.experiments.circuits.claims import judge
from jaxbil.experiments.circuits.config import CircuitsConfig
from jaxbil.experiments.study import Findings
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.folder import RunFolder


class CircuitsStudy:
    def __init__(self, config: CircuitsConfig) -> None:
        if devices.several_hosts():
            raise ConfigError("The circuit analysis uses the devices of one host. Start it as a single process.")
        if not config.dataset:
            raise ConfigError("Give the text to analyse, as in --config.dataset=stories.jsonl.")
        self.config = config
        self.data_record = survey(self._texts(), config.dataset)
        lm, sae_out = load_transformer(config.model, scale_attn=config.scale_attn), load_sae(config.sae_out)
        sae_in = None if config.sae_in is None else load_sae(config.sae_in)
        site = Site(lm, config.layer, sae_out, sae_in, config.point_in)
        self.job = Job(site, config, self._texts, self.data_record["documents"])
        self.model_record: dict[str, Any] = {"kind": "external", "warnings": site.warnings}
        self.identity = {
            "data_fingerprint": self.data_record["fingerprint"],
            **self.job.fingerprints,
            "outputs": ["features.csv"],
        }

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> Trained:
        """Nothing is trained. The steps that resume are documents."""
        config = self.config
        folder.refuse_to_replace(filter(None, (config.model, config.sae_out, config.sae_in, config.dataset)))
        folder.begin()
        self.analysis = self.job.run(folder.checkpoints, progress)
        resumed, used = self.analysis.resumed_from, jax.local_device_count()
        return Trained([], {}, [], self.job.total, 0.0, resumed_from_step=resumed, devices=used)

    def measure(self, trained: Trained, progress: bool) -> Findings:
        analysis = self.analysis
        table = pd.DataFrame([{"model": self.config.model, **analysis.row}])
        return Findings(table, analysis.arrays, judge([analysis], self.config.sae_out), analysis.tables)

    def _texts(self) -> Iterator[str]:
        return itertools.islice(documents(self.config.dataset), self.config.documents)
