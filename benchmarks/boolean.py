"""Boolean nets on the sweep engine against a PyTorch loop, and a whole scaling study."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from measure import hardware, in_turns, peak_bytes, seconds, target, torch_device
from torch import nn

import jaxbil
from jaxbil.experiments.boolean import task
from jaxbil.experiments.boolean.study import BooleanStudy
from jaxbil.resources import resolve_budget
from jaxbil.sweep.group import Group

EPOCHS = 5  # a round


def torch_epochs(config: jaxbil.BooleanConfig, study: BooleanStudy) -> Callable[[], object]:
    """One model. Like the engine, it scores the validation rows after each epoch."""
    arrays = (*study.problems[0].draw("train", config.examples[0]), *study.problems[0].draw("valid", 1000))
    x, y, valid_x, valid_y = (torch.as_tensor(array.astype(np.float32), device=torch_device()) for array in arrays)
    net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1, bias=False)).to(x.device)
    optimizer, loss = torch.optim.Adam(net.parameters(), config.learning_rate, fused=True), nn.BCEWithLogitsLoss()

    def train() -> object:
        for _ in range(EPOCHS):
            order = torch.randperm(len(x), device=x.device)[: len(x) // config.batch_size * config.batch_size]
            for rows, labels in zip(x[order].split(config.batch_size), y[order].split(config.batch_size), strict=True):
                optimizer.zero_grad()
                loss(net(rows), labels).backward()
                optimizer.step()
            with torch.inference_mode():
                score = loss(net(valid_x), valid_y)
        return score

    return train


def compare(models: int, rounds: int) -> None:
    config = jaxbil.load_config("boolean:scaling", clauses=16, hidden=32, seeds=range(models), patience=None)
    study = BooleanStudy(config)
    group = Group(study.task(*(study.members[0][key] for key in task.SHAPES)), study.members, [], None, study.data)
    compile_seconds = seconds(lambda: group.compile(resolve_budget(None)))
    times = in_turns({"jaxbil": lambda: group.advance(EPOCHS), "torch": torch_epochs(config, study)}, rounds + 1)
    ours, theirs = (
        statistics.median(times[name][1:]) / EPOCHS / count for name, count in (("jaxbil", models), ("torch", 1))
    )
    print(f"\nPer model and epoch: PyTorch {theirs * 1e3:.1f} ms, jaxbil {ours * 1e3:.2f} ms over {models} models")
    print(f"Compiling, once and not counted above: {compile_seconds:.1f} s")
    target("Against a PyTorch loop", f"{theirs / ours:.0f}x", "60x", theirs / ours >= 60)


def scaling(out: str) -> None:
    started = time.perf_counter()
    peak, _ = peak_bytes(["-m", "jaxbil.train", "--config", "boolean:scaling", "--out", out, "--overwrite"])
    target(
        "3 widths x 12 clause counts x 10 formulas, whole command", f"{time.perf_counter() - started:.0f} s", None, True
    )
    target("Its peak host memory", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["compare", "scaling"])
    parser.add_argument("--out", help="keep the scaling study in this folder, replacing the run that is there")
    options = parser.parse_args()
    print(hardware())
    if options.only != "compare":
        with tempfile.TemporaryDirectory() as scratch:
            scaling(options.out or scratch)
    if options.only != "scaling":
        compare(options.models, options.rounds)


if __name__ == "__main__":
    main()
