"""Boolean nets on the sweep engine against a PyTorch loop and a batched ensemble, and a whole scaling study."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target, torch_device
from torch import nn
from torch_batched import boolean_sweep

import jaxbil
from jaxbil.boolean.study import study, task
from jaxbil.boolean.study.problems import Problem, sample_data
from jaxbil.runtime.resources import resolve_budget
from jaxbil.sweep.group import Group

EPOCHS = 5  # a round
GPU_EPOCHS = 20  # for all models at once. A loop over one model is no faster on a GPU, so it keeps to EPOCHS.


def splits(config: jaxbil.BooleanConfig, problem: Problem) -> tuple[np.ndarray, ...]:
    return (*problem.draw("train", config.examples[0]), *problem.draw("valid", 1000))


def torch_epochs(config: jaxbil.BooleanConfig, problem: Problem) -> Callable[[], torch.Tensor]:
    """One model. Like the engine, it scores the validation rows after each epoch."""
    arrays = splits(config, problem)
    x, y, valid_x, valid_y = (torch.as_tensor(array.astype(np.float32), device=torch_device()) for array in arrays)
    net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1, bias=False)).to(x.device)
    optimizer, loss = torch.optim.Adam(net.parameters(), config.learning_rate, fused=True), nn.BCEWithLogitsLoss()

    def train() -> torch.Tensor:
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


def on_threads(
    threads: int, train: Callable[[], torch.Tensor], keep: Callable[[torch.Tensor], None] = lambda losses: None
) -> Callable[[], None]:
    def work() -> None:
        torch.set_num_threads(threads)
        keep(train())

    return work


def compare(models: int, rounds: int) -> None:
    config = jaxbil.load_config("boolean:scaling", clauses=16, hidden=32, seeds=range(models), patience=None)
    epochs = GPU_EPOCHS if on_gpu() else EPOCHS
    config = config.replace(epochs=max(config.epochs, (rounds + 1) * epochs))
    config = config.resolved()
    members = study.members_of(config)
    data = sample_data(config, members, progress=False)
    group = Group(task.make_task(config, *(members[0][key] for key in task.SHAPES)), members, [], None, data.splits)
    compile_seconds = seconds(lambda: group.compile(resolve_budget(None)))
    all_splits = [splits(config, problem) for problem in data.problems]
    losses: list[torch.Tensor] = []
    # Each contender, with how many model-epochs of work it does in a round.
    contenders = {"jaxbil": (lambda: group.advance(epochs), models * epochs)}
    # Products this small can be faster on one thread, so PyTorch gets the better of the two.
    for threads in {torch.get_num_threads()} if on_gpu() else {1, torch.get_num_threads()}:
        loop = torch_epochs(config, data.problems[0])
        batched = boolean_sweep(config, all_splits, epochs)
        contenders[f"loop, threads={threads}"] = (on_threads(threads, loop), EPOCHS)
        contenders[f"batched, threads={threads}"] = (on_threads(threads, batched, losses.append), models * epochs)
    times = in_turns({name: work for name, (work, _) in contenders.items()}, rounds + 1)
    each = {name: statistics.median(times[name][1:]) / count for name, (_, count) in contenders.items()}
    print(f"\nMilliseconds per model and epoch, with {models} models. Compiling took {compile_seconds:.1f} s, once.")
    for name, took in each.items():
        print(f"  {name:<24}{took * 1e3:10.3f}")
    for kind, label, goal in (("loop", "a PyTorch loop", 60), ("batched", "batched PyTorch", 1)):
        ratio = min(took for name, took in each.items() if name.startswith(kind)) / each["jaxbil"]
        target(f"Against {label}", f"{ratio:.1f}x", f"{goal}x", ratio >= goal)
    our_loss = np.median(group.state.history["valid_loss"][:, group.epochs_done - 1])
    their_loss = np.median(losses[-1].cpu().numpy())
    label = f"Median validation loss after {group.epochs_done} epochs, jaxbil and batched"
    target(label, f"{our_loss:.3f}, {their_loss:.3f}", "within 1.5x", 1 / 1.5 < our_loss / their_loss < 1.5)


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
    parser.add_argument("--quick", action="store_true", help="the comparison alone, for one round")
    options = parser.parse_args()
    print(hardware())
    if options.quick:
        reduced("one round")
        compare(options.models, rounds=1)
        return
    if options.only != "compare":
        with tempfile.TemporaryDirectory() as scratch:
            scaling(options.out or scratch)
    if options.only != "scaling":
        compare(options.models, options.rounds)


if __name__ == "__main__":
    main()
