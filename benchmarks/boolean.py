"""Boolean nets on the sweep engine against a PyTorch loop, and a whole scaling study."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from measure import hardware, in_turns, on_gpu, peak_bytes, seconds, target, torch_device
from torch import nn
from torch_batched import boolean_sweep

import jaxbil
from jaxbil.experiments.boolean import grid, task
from jaxbil.experiments.boolean.data import sample_data
from jaxbil.experiments.boolean.problems import Problem
from jaxbil.resources import resolve_budget
from jaxbil.sweep.group import Group

EPOCHS = 5  # a round
GPU_EPOCHS = 20  # for all models at once. A loop over one model is no faster on a GPU, so it keeps to EPOCHS.


def splits(config: jaxbil.BooleanConfig, problem: Problem) -> tuple[np.ndarray, ...]:
    return (*problem.draw("train", config.examples[0]), *problem.draw("valid", 1000))


def torch_epochs(config: jaxbil.BooleanConfig, problem: Problem) -> Callable[[], object]:
    """One model. Like the engine, it scores the validation rows after each epoch."""
    arrays = splits(config, problem)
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
    epochs = GPU_EPOCHS if on_gpu() else EPOCHS
    config = config.replace(epochs=max(config.epochs, (rounds + 1) * epochs))
    config = config.resolved()
    members = grid.members(config)
    data = sample_data(config, members, progress=False)
    group = Group(task.make_task(config, *(members[0][key] for key in task.SHAPES)), members, [], None, data.splits)
    compile_seconds = seconds(lambda: group.compile(resolve_budget(None)))
    # Each contender, with how many model-epochs of work it does in a round.
    contenders = {
        "jaxbil": (lambda: group.advance(epochs), models * epochs),
        "loop": (torch_epochs(config, data.problems[0]), EPOCHS),
    }
    losses: list[torch.Tensor] = []
    if on_gpu():
        batched = boolean_sweep(config, [splits(config, problem) for problem in data.problems], epochs)
        contenders["batched"] = (lambda: losses.append(batched()), models * epochs)
    times = in_turns({name: work for name, (work, _) in contenders.items()}, rounds + 1)
    each = {name: statistics.median(times[name][1:]) / count for name, (_, count) in contenders.items()}
    ours, theirs = each["jaxbil"], each["loop"]
    print(f"\nPer model and epoch: PyTorch {theirs * 1e3:.1f} ms, jaxbil {ours * 1e3:.3f} ms over {models} models")
    print(f"Compiling, once and not counted above: {compile_seconds:.1f} s")
    target("Against a PyTorch loop", f"{theirs / ours:.0f}x", "60x", theirs / ours >= 60)
    if losses:
        our_loss = np.median(group.state.history["valid_loss"][:, group.epochs_done - 1])
        print(f"Batched PyTorch: {each['batched'] * 1e3:.3f} ms per model and epoch")
        print(f"Median validation loss at the end: jaxbil {our_loss:.3f}, batched PyTorch {losses[-1].median():.3f}")
        target("Against batched PyTorch", f"{each['batched'] / ours:.1f}x", None, True)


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
