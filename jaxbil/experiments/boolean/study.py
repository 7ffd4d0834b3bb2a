"""The Boolean study's stages."""

import functools
import logging
import zlib
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil import sweep
from jaxbil.analysis.boolean.oracle import Oracle
from jaxbil.analysis.boolean.recovery import agreement
from jaxbil.errors import InputError
from jaxbil.experiments.boolean import problems, task
from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.experiments.boolean.measure import TEST_EXAMPLES, Row, answers, code_measures, measure
from jaxbil.experiments.boolean.topics import TOPICS
from jaxbil.experiments.study import Findings, fingerprint
from jaxbil.models.boolean_net import BooleanNet
from jaxbil.resources import cpu_cores, in_threads, require_memory
from jaxbil.sweep.folder import RunFolder

_log = logging.getLogger(__name__)

_VALID_EXAMPLES = 1000
_SHOWN = 6


class BooleanStudy:
    def __init__(self, config: BooleanConfig) -> None:
        self.config, self.members = config, problems.members(config)
        rows = [member["examples"] * (member["inputs"] + 64) for member in self.members]
        require_memory(
            sum(rows) / 4 + 40 * max(rows), "Sampling the data", "Lower examples, or train fewer nets at once."
        )
        self.task = functools.partial(task.make_task, config)
        for shape in {tuple(member[key] for key in task.SHAPES) for member in self.members}:
            self.task(*shape)  # refuses a bad batch size or embedding before the sampling

        keys = [
            tuple(member[key] for key in ("family", "clauses", "outputs", "examples", "positives", "seed"))
            for member in self.members
        ]
        distinct = dict(zip(keys, self.members, strict=True))
        with threadpool_limits(1, "blas"):
            made = dict(zip(distinct, in_threads(self._make, distinct.values(), cpu_cores()), strict=True))
        self.problems, self.data = zip(*(made[key] for key in keys), strict=True)
        digest = fingerprint(
            {str(key): np.array([zlib.crc32(own["train"].tobytes())], np.uint32) for key, (_, own) in made.items()}
        )
        self.data_record = {"name": "sampled", "fingerprint": digest, "test_examples": TEST_EXAMPLES}
        self.model_record: dict[str, Any] = {"kind": "boolean"}
        self.identity = {"data_fingerprint": digest}

    def _make(self, member: dict[str, Any]) -> tuple[problems.Problem, dict[str, np.ndarray]]:
        problem, counts = (
            problems.Problem.of(self.config, member),
            {"train": member["examples"], "valid": _VALID_EXAMPLES},
        )
        return problem, {split: task.packed(*problem.draw(split, count)) for split, count in counts.items()}

    def train(self, folder: RunFolder, memory_budget: float | None, progress: bool) -> sweep.Trained:
        _log.info("%d nets", len(self.members))
        options: dict[str, Any] = {"folder": folder, "memory_budget": memory_budget, "progress": progress}
        return sweep.train(self.task, self.members, None, shapes=task.SHAPES, member_data=self.data, **options)

    def measure(self, trained: sweep.Trained, progress: bool) -> Findings:
        count = len(self.members)
        if all(map(trained.diverged, range(count))):
            raise InputError("Every net diverged. Lower learning_rate, and pass --overwrite.")
        with threadpool_limits(1, "blas"):
            rows = in_threads(functools.partial(self._row, trained), range(count), cpu_cores())
            table = pd.DataFrame(list(tqdm(rows, "Measuring", count, unit="net", disable=not progress)))
        firsts = table[~table["diverged"]].drop_duplicates(list(problems.AXES)).index.to_numpy()
        shown = firsts[np.unique(np.linspace(0, len(firsts) - 1, _SHOWN).round().astype(int))]
        arrays, tables = {"shown": shown}, {}
        for index in shown:
            arrays.update({f"net{index}/{name}": weight for name, weight in trained.weights(index).items()})
            arrays[f"formulas{index}"] = np.array([str(formula) for formula in self.problems[index].formulas])
            if "agreement" in table and pd.notna(table["agreement"][index]):
                tables[f"agreement{index}"] = agreement(
                    BooleanNet(trained.weights(index)), table["recovered"][index], output=0
                )
        if self.config.topic == "emergence" and self.config.model == ("relu",):
            tables["emergence"] = pd.concat(
                self._emergence(trained, index) for index in table.index[~table["diverged"]]
            )
            arrays.update({f"start/{name}": stack[0] for name, stack in trained.kept(shown[0]).items()})
        return Findings(table, arrays, TOPICS[self.config.topic].judge(self.config, table, tables), tables)

    def _row(self, trained: sweep.Trained, index: int) -> Row:
        member, config = self.members[index], self.config
        row = {**member, "diverged": trained.diverged(index)}
        if row["diverged"]:
            return row
        model, (labels, *words) = task.build(trained.weights(index)), self.data[index]["train"]
        x, y = (
            np.unpackbits(np.column_stack(part).view(np.uint8), 1, size, "little")
            for part, size in ((words, member["inputs"]), ([labels], member["outputs"]))
        )
        row.update(
            measure(
                model,
                self.problems[index],
                member["family"],
                TOPICS[config.topic].recovers or config.formula is not None,
            )
        )
        row.update(
            train_error=(answers(model, x) != y).any(1).mean(),
            epochs=trained.epochs(index) * config.epochs / len(trained.history(index)["loss"]),
        )
        return {
            key: value.item() if isinstance(value, np.ndarray | np.generic) else value for key, value in row.items()
        }

    def _emergence(self, trained: sweep.Trained, index: int) -> pd.DataFrame:
        kept, problem, rows = trained.kept(index), self.problems[index], []
        x, y = problem.draw("test", TEST_EXAMPLES)
        for place, part in enumerate(task.kept_parts(self.config)):
            net = Oracle(BooleanNet({name: stack[place] for name, stack in kept.items()}), 0)
            measures = {key: float(v) for key, v in code_measures(net.w1, net.b1, net.w2, problem.formulas[0]).items()}
            rows.append(
                {
                    "seed": self.members[index]["seed"],
                    "epoch": part / task.FINE_PARTS,
                    "error": np.mean(net(x) != y[:, 0]),
                    **measures,
                }
            )
        return pd.DataFrame(rows)
