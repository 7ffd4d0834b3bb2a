"""The vision sweep against PyTorch loops and the machine's matmul rate.

Every contender trains the study's model under its four regimes and scores the test set after each epoch.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target, torch_device
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torch_batched import vision_sweep

from jaxbil import sweep
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.loading import load_dataset
from jaxbil.classifiers.studies.config import Regime, VisionConfig, members
from jaxbil.classifiers.studies.images import mlp_task
from jaxbil.runtime.resources import resolve_budget
from jaxbil.sweep.group import Group

Work = Callable[[], object]
MATMUL_SHAPES = [(2048, 784, 256), (2048, 784, 1024), (2048, 2048, 2048)]
GPU_MATMUL_SHAPES = [(40960, 784, 256), (4096, 4096, 4096)]  # the others would not fill it
# The engine leaves a sweep on the device for seconds at a time, which on a GPU is many epochs.
GPU_EPOCHS = 20
GOAL_SECONDS = 5  # for the whole grid on a GPU
MNIST_ROWS = (60_000, 10_000)
FEW_ROWS = (10_240, 1_700)


class TorchMLP(nn.Module):
    def __init__(self, inputs: int, width: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width, bias=False)
        self.both = nn.Linear(width, 2 * width, bias=False)
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        left, right = self.both(self.embed(x)).chunk(2, dim=-1)
        return self.head(left * right)


def torch_epoch(config: VisionConfig, data: Dataset, regime: Regime, tuned: bool) -> Work:
    device = torch_device()
    x, y, test_x, test_y = (torch.as_tensor(array, device=device) for array in (*data.train, *data.test))
    y, test_y = y.long(), test_y.long()
    model = TorchMLP(x.shape[1], config.width, len(data.classes)).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), config.learning_rate, weight_decay=regime.weight_decay, fused=tuned or None
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.epochs)
    examples = TensorDataset(x, y)
    if on_gpu():  # a batch in one gather, since each row would launch kernels of its own
        sampler = BatchSampler(RandomSampler(examples), config.batch_size, drop_last=True)
        loader = DataLoader(examples, batch_size=None, sampler=sampler)
    else:
        loader = DataLoader(examples, config.batch_size, shuffle=True, drop_last=True)

    def index_batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for rows in torch.randperm(len(x), device=device).split(config.batch_size)[: len(loader)]:
            yield x.index_select(0, rows), y[rows]

    def epoch() -> object:
        for batch, labels in index_batches() if tuned else loader:
            if regime.noise:
                batch.add_(torch.randn_like(batch), alpha=regime.noise)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
        schedule.step()
        with torch.inference_mode():
            logits = model(test_x)
            return nn.functional.cross_entropy(logits, test_y), (logits.argmax(-1) == test_y).float().mean()

    return epoch


def torch_regimes(config: VisionConfig, data: Dataset, tuned: bool, epochs: int = 1) -> Work:
    models = [torch_epoch(config, data, regime, tuned) for regime in config.regimes.values()]
    return lambda: [epoch() for epoch in models for _ in range(epochs)]


def epochs_a_round() -> int:
    return GPU_EPOCHS if on_gpu() else 1


def compiled_sweep(config: VisionConfig, data: Dataset, count: int) -> tuple[Group, float]:
    """The engine's group for `count` members, and the seconds that compiling it took."""
    regimes = len(config.regimes)
    config = config.replace(seeds=range(max(1, count // regimes)))
    numeric = ("noise", "weight_decay", "learning_rate")
    splits = jax.device_put((data.train, data.test))
    group = Group(mlp_task(config, data, noisy=True), members(config, config.regimes)[-count:], numeric, splits)
    return group, seconds(lambda: group.compile(resolve_budget(None)))


def epoch_flops(config: VisionConfig, data: Dataset) -> float:
    """The matmuls of one model's epoch. The input needs no gradient, so the embedding costs two, not three."""
    embed = config.width * data.train.x.shape[1]
    rest = 2 * config.width**2 + config.width * len(data.classes)
    trained = len(data.train.x) // config.batch_size * config.batch_size
    return 2.0 * (trained * (2 * embed + 3 * rest) + len(data.test.x) * (embed + rest))


def matmuls(flops: float) -> dict[str, Work]:
    """For each library and shape, as much plain matmul as `flops`."""

    def repeat(multiply: Work, count: int) -> object:
        for _ in range(count - 1):
            multiply()
        return multiply()

    work: dict[str, Work] = {}
    for m, k, n in GPU_MATMUL_SHAPES if on_gpu() else MATMUL_SHAPES:
        count = round(flops / (2 * m * k * n))
        k = round(flops / (2 * m * n * count))  # so that every entry does the same arithmetic
        a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        on_jax = functools.partial(jax.jit(jax.numpy.matmul), *jax.device_put((a, b)))
        tensors = [torch.as_tensor(array, device=torch_device()) for array in (a, b, np.zeros((m, n), np.float32))]
        on_torch = functools.partial(torch.matmul, *tensors[:2], out=tensors[2])
        work[f"matmul, jax {m}x{k}x{n}"] = functools.partial(repeat, on_jax, count)
        work[f"matmul, torch {m}x{k}x{n}"] = functools.partial(repeat, on_torch, count)
    return work


def compare(config: VisionConfig, data: Dataset, rounds: int) -> None:
    regimes, flops = len(config.regimes), epoch_flops(config, data)
    models, epochs = regimes * len(config.seeds), epochs_a_round()
    config = config.replace(epochs=max(config.epochs, (rounds + 1) * epochs))
    group, compile_seconds = compiled_sweep(config, data, models)
    print(f"Compiling the {models}-model sweep, once and not counted below: {compile_seconds:.1f} s", flush=True)
    # Each contender, with how many model-epochs of work it does in a round.
    contenders = {
        "jaxbil": (lambda: group.advance(epochs), models * epochs),
        "PyTorch, tuned": (torch_regimes(config, data, tuned=True, epochs=epochs), regimes * epochs),
        "PyTorch, DataLoader": (torch_regimes(config, data, tuned=False), regimes),
        **{name: (work, regimes * epochs) for name, work in matmuls(regimes * epochs * flops).items()},
    }
    goals: dict[str, float | None] = {"PyTorch, DataLoader": 1.6, "PyTorch, tuned": 1.1}
    accuracies: list[torch.Tensor] = []
    if on_gpu():
        batched = vision_sweep(config, data, epochs)
        contenders["PyTorch, batched"] = (lambda: accuracies.append(batched()), models * epochs)
        goals["PyTorch, batched"] = None

    def show(name: str, took: float) -> None:
        print(f"  {name:<30}{took / contenders[name][1] * 1e3:8.2f}", flush=True)

    print(f"Milliseconds per model and epoch, as each contender ends. The first of {rounds + 1} rounds warms up")
    times = in_turns({name: work for name, (work, _) in contenders.items()}, rounds + 1, show)
    each = {name: [took / contenders[name][1] for took in times[name][1:]] for name in times}
    median = {name: statistics.median(values) for name, values in each.items()}

    print(f"\nMilliseconds per model and epoch over {rounds} rounds, after one to warm up")
    print(f"{'':<32}{'median':>8}{'best':>8}{'worst':>8}{'GFLOP/s':>9}")
    for name, values in each.items():
        columns = "".join(f"{took * 1e3:8.2f}" for took in (median[name], min(values), max(values)))
        print(f"{name:<32}{columns}{flops / median[name] / 1e9:9.0f}")
    if accuracies:
        ours = group.state.history["accuracy"][:, group.epochs_done - 1].mean()
        print(f"Mean test accuracy at the end: jaxbil {ours:.2%}, batched PyTorch {accuracies[-1].mean():.2%}")
    print()
    for name, goal in goals.items():
        ratio = median[name] / median["jaxbil"]
        target(f"Against {name}", f"{ratio:.2f}x", f"{goal}x" if goal else None, ratio >= (goal or 0))
    share = min(took for name, took in median.items() if name.startswith("matmul")) / median["jaxbil"]
    target("Share of the best matmul rate", f"{share:.0%}", "80%", share >= 0.8)


def grid(config: VisionConfig, data: Dataset) -> None:
    """The study's models from start to finish, through the public function."""
    models = members(config, config.regimes)
    trained = sweep.train(mlp_task(config, data, noisy=True), models, (data.train, data.test), progress=False)
    goal = f"{GOAL_SECONDS} s" if on_gpu() else None
    label = f"Training the {len(models)}-model grid, epochs={config.epochs}"
    target(label, f"{trained.seconds:.1f} s", goal, trained.seconds <= GOAL_SECONDS)
    target("Compiling it beforehand", f"{trained.compile_seconds:.1f} s", None, True)


def repeated_sample(rows: tuple[int, int]) -> Dataset:
    """The packaged MNIST sample, repeated to so many training and test images. Speed depends only on the shapes."""
    data = load_dataset("mnist_sample")
    train, test = (
        Split(*(np.resize(array, (count, *array.shape[1:])) for array in split))
        for split, count in zip((data.train, data.test), rows, strict=True)
    )
    return dataclasses.replace(data, train=train, test=test)


def quick() -> None:
    rows = MNIST_ROWS if on_gpu() else FEW_ROWS
    reduced(f"one round, on the MNIST sample repeated to {rows[0]:,} images")
    compare(VisionConfig(), repeated_sample(rows), rounds=1)


def scale(config: VisionConfig, data: Dataset, counts: list[int]) -> None:
    print(f"\n{'members':>8}{'model-epochs/s':>16}{'compile, s':>12}")
    epochs = epochs_a_round()
    for count in counts:
        group, compile_seconds = compiled_sweep(config, data, count)
        rounds = 3 if on_gpu() else max(1, 20 // count)
        visit = functools.partial(group.advance, epochs)
        took = statistics.median(seconds(visit) for _ in range(rounds))
        print(f"{count:8}{count * epochs / took:16.2f}{compile_seconds:12.1f}", flush=True)


def memory(dataset: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--config", "vision.py", f"--config.dataset={dataset}", "--config.epochs=3", "--out", out]
        peak, _ = peak_bytes(["-m", "jaxbil.train", *flags])
    print()
    target("Peak host memory, 20 models, whole command", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--members", type=int, nargs="+", default=[1, 4, 8, 20, 40, 80], help="the sizes for scale")
    parser.add_argument("--only", choices=["compare", "grid", "scale", "memory"])
    parser.add_argument("--quick", action="store_true", help="one round of the comparison, with no data")
    options = parser.parse_args()
    print(hardware())
    if options.quick:
        quick()
        return
    if options.only in (None, "memory"):
        memory(options.dataset)  # first, while this process holds no device memory
    config, data = VisionConfig(), load_dataset(options.dataset)
    if options.only == "grid" or (options.only is None and on_gpu()):  # half an hour on two cores
        grid(config, data)
    if options.only in (None, "compare"):
        compare(config, data, options.rounds)
    if options.only in (None, "scale"):
        scale(config, data, options.members)


if __name__ == "__main__":
    main()
