"""The language study's stages: tokenizer, transformer, SAEs, circuits."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxbil import sweep
from jaxbil.analysis.circuits.faithfulness import faithfulness
from jaxbil.analysis.circuits.interface import Circuits
from jaxbil.analysis.circuits.site import Site
from jaxbil.convert.stored import save_model
from jaxbil.data import negation
from jaxbil.data.text import survey
from jaxbil.data.tokens import batches, packed
from jaxbil.errors import DataError, InputError
from jaxbil.experiments.circuits.analyse import Analysis, Job, check_words
from jaxbil.experiments.circuits.claims import judge
from jaxbil.experiments.circuits.scan import check_size
from jaxbil.experiments.language import sae_task, transformer_task
from jaxbil.experiments.language.config import LanguageConfig
from jaxbil.experiments.language.corpus import open_corpus, train_tokenizer
from jaxbil.experiments.language.negation_check import NegationCheck
from jaxbil.experiments.study import Findings, fingerprint
from jaxbil.models.sae import SAE
from jaxbil.models.transformer import Transformer
from jaxbil.resources import require_memory
from jaxbil.sweep.folder import RunFolder

_log = logging.getLogger(__name__)


class LanguageStudy:
    def __init__(self, config: LanguageConfig) -> None:
        config.check()
        check_size(config.width * config.sae_expansion, min(config.width, max(config.ranks, default=2)), config.width)
        self.config, self.corpus = config, open_corpus(config.dataset)
        whole = survey(itertools.chain(self.corpus.valid(), self.corpus.train()), config.dataset)
        self.analysed = survey(self._valid(), f"The validation text of {config.dataset}")["documents"]
        self.tokenizer = train_tokenizer(self.corpus.train(), config.vocabulary)
        self.rows = tuple(
            packed(part(), self.tokenizer, config.context) for part in (self.corpus.train, self.corpus.valid)
        )
        if len(self.rows[0]) < config.batch_size or not len(self.rows[1]):
            raise DataError(
                f"{config.dataset} makes {len(self.rows[0])} training and {len(self.rows[1])} validation rows of "
                f"{config.context} tokens, and a batch has {config.batch_size}. Give more text, with a document on "
                "each line, or lower context or batch_size."
            )
        some = itertools.islice(self.corpus.train(), sae_task.STAGES[-1] * config.sae_batch_size)
        sae_task.require_tokens(
            config, sum(b.counted.sum() for b in batches(some, self.tokenizer, config.context, 4096))
        )
        self.sae_tokens = min(config.sae_tokens, self.rows[0].size + config.context)
        require_memory(16 * self.sae_tokens * config.width, "Holding the SAEs' activations", "Lower sae_tokens.")
        self.shape = transformer_task.architecture(config, len(self.tokenizer))
        self.task = transformer_task.make_task(config, self.shape, len(self.rows[0]))
        untrained = transformer_task.build(self.shape, self.task.init(jax.random.key(0), {}), self.tokenizer)
        check_words(untrained, config.sae_layer, config)
        self.data_record = {**whole, "train_tokens": self.rows[0].size, "validation": self.corpus.split}
        self.model_record: dict[str, Any] = {"kind": "transformer"}
        self.identity = {"data_fingerprint": whole["fingerprint"], "outputs": ["features.csv", "models"]}

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> sweep.Trained:
        self.folder, self.budget = folder, memory_budget
        _log.info("A transformer on %s tokens of %s", f"{self.rows[0].size:,}", self.config.dataset)
        members = sweep.grid(seed=self.config.seeds)
        return sweep.train(self.task, members, self.rows, folder=folder, memory_budget=memory_budget, progress=progress)

    def measure(self, trained: sweep.Trained, progress: bool) -> Findings:
        """The tables and contexts are those of the first seed that did not diverge."""
        sound = [index for index in range(len(trained.members)) if not trained.diverged(index)]
        if not sound:
            raise InputError("Every transformer diverged. Lower learning_rate, and pass --overwrite.")
        analyses = {index: self._analyse(trained, index, progress) for index in sound}
        rows = [
            {**member, **(analyses[index].row if index in analyses else {}), "diverged": index not in analyses}
            for index, member in enumerate(trained.members)
        ]
        first = analyses[sound[0]]
        arrays = {**first.arrays, **{f"history_{name}": curve for name, curve in trained.history(sound[0]).items()}}
        return Findings(pd.DataFrame(rows), arrays, judge(list(analyses.values())), first.tables)

    def _valid(self) -> Iterator[str]:
        return itertools.islice(self.corpus.valid(), self.config.documents)

    def _analyse(self, trained: sweep.Trained, index: int, progress: bool) -> Analysis:
        config, seed = self.config, trained.members[index]["seed"]
        work, models = self.folder.checkpoints / f"seed-{seed}", self.folder.models / f"seed-{seed}"
        lm = transformer_task.build(self.shape, trained.weights(index), self.tokenizer)
        _export(lm, models / "transformer")
        sae_in, stages = self._train_saes(lm, seed, work / "saes", progress)
        for name, sae in {
            "sae-in": sae_in,
            "sae-out": stages[-1],
            **{f"sae-out-v{v}": s for v, s in enumerate(stages[:-1])},
        }.items():
            _export(sae, models / name)

        site = Site(lm, config.sae_layer, stages[-1], sae_in, None)
        job = Job(site, config, self._valid, self.analysed)
        check = NegationCheck(site) if config.dataset == negation.NAME else None
        job.chosen += [(feature, "negation x sentiment") for feature in (check.found if check else ())]
        analysis = job.run(work, progress)
        analysis.row["loss"] = _loss(lm, self.rows[1], config.batch_size)
        by_stage = []
        for version, sae in enumerate(stages):
            table = (
                analysis.tables["features"]
                if sae is stages[-1]
                else Circuits(lm, site.layer, sae).correlation(self._valid())
            )
            unexplained = faithfulness(Site(lm, site.layer, sae, None, None), job.sample())["unexplained_out"]
            by_stage.append(
                table[["feature", "count", "r_rank_1", "r_rank_2"]].assign(version=version, unexplained=unexplained)
            )
        analysis.tables["sae_training"] = pd.concat(by_stage, ignore_index=True)
        if check:
            analysis.tables["negation"] = check.table()
            analysis.row.update(
                {f"{kind}_after_ablation": analysis.tables["negation"][kind][1] for kind in ("negated", "plain")}
            )
        return analysis

    def _train_saes(self, lm: Transformer, seed: int, path: Path, progress: bool) -> tuple[SAE, list[SAE]]:
        """The input SAE, and the output SAE at each stage of its training."""
        config = self.config
        _log.info("SAEs around layer %d, seed %d", config.sae_layer, seed)
        data = sae_task.Activations(lm, config.sae_layer, self.corpus.train(), self.sae_tokens)
        task, members = sae_task.make_task(config, data.unit.shape[1]), sweep.grid(seed=[seed], point=[0, 1])
        with sweep.claim(path, {"stage": "saes", "data_fingerprint": fingerprint(lm.weights())}) as folder:
            trained = sweep.train(task, members, data.unit, folder=folder, memory_budget=self.budget, progress=progress)
        if trained.diverged(0) or trained.diverged(1):
            raise InputError("An SAE diverged. Lower sae_learning_rate, and pass --overwrite.")
        kept = [
            {name: stack[stage] for name, stack in trained.kept(1).items()} for stage in range(len(sae_task.STAGES))
        ]
        return sae_task.build(config, trained.weights(0), data, 0), [sae_task.build(config, w, data, 1) for w in kept]


def _export(model: Transformer | SAE, folder: Path) -> None:
    if not folder.exists():  # an interrupted run may have saved it, whole
        save_model(model, folder)


def _loss(lm: Transformer, rows: np.ndarray, batch_size: int) -> float:
    some = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    return float(np.average([lm.loss(tokens) for tokens in some], weights=[len(tokens) for tokens in some]))
