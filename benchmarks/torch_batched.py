"""The strongest PyTorch baselines: all models in batched products, and on a GPU each step a CUDA graph.

A loop over small models leaves the device waiting for Python, so beating only that would say little.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from measure import on_gpu, torch_device
from torch.nn import functional

from jaxbil import BooleanConfig, VisionConfig
from jaxbil.classifiers.datasets.dataset import Dataset


class Graphed:
    """Records the kernels of `step` once. A call replays them, with no Python in between."""

    def __init__(self, step: Callable[[], None]) -> None:
        self.step = step  # keeps alive the tensors that the graph reads
        self.graph = torch.cuda.CUDAGraph()
        # Lazy set-up, such as the optimiser's state, must happen before the recording and on another stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            step()

    def __call__(self) -> None:
        self.graph.replay()


def stacked_weights(models: int, outputs: int, inputs: int, fan_in: int | None = None) -> torch.Tensor:
    limit = (fan_in or inputs) ** -0.5
    return torch.empty(models, outputs, inputs, device=torch_device()).uniform_(-limit, limit).requires_grad_()


def vision_sweep(config: VisionConfig, data: Dataset, epochs: int) -> Callable[[], torch.Tensor]:
    """Trains every regime and seed for `epochs` a call, and returns the accuracies.

    As in the engine, the regimes of a seed share their batches and noise.
    """
    device, seeds, size = torch_device(), len(config.seeds), config.batch_size
    x, y, test_x, test_y = (torch.as_tensor(array, device=device) for array in (*data.train, *data.test))
    y, test_y = y.long(), test_y.long()
    regimes = list(config.regimes.values())
    models = len(regimes) * seeds
    noise = torch.tensor([regime.noise for regime in regimes], device=device).view(-1, 1, 1, 1)
    decay = torch.tensor([regime.weight_decay for regime in regimes], device=device)
    decay = decay.repeat_interleave(seeds).view(-1, 1, 1)

    embed = stacked_weights(models, config.width, x.shape[1])
    both = stacked_weights(models, 2 * config.width, config.width)
    head = stacked_weights(models, len(data.classes), config.width)
    rate = torch.tensor(config.learning_rate, device=device)
    optimizer = torch.optim.Adam([embed, both, head], rate, fused=True, capturable=True)
    rows = torch.randint(len(x), (seeds, size), device=device)  # the graph reads each batch's rows from here

    def logits(inputs: torch.Tensor) -> torch.Tensor:
        """[models, classes, examples] from [models, examples, inputs]."""
        left, right = both.bmm(embed.bmm(inputs.mT)).chunk(2, dim=1)
        return head.bmm(left * right)

    def step() -> None:
        clean = x[rows]
        noisy = torch.addcmul(clean, noise, torch.randn_like(clean)).flatten(0, 1)
        optimizer.zero_grad()
        (models * functional.cross_entropy(logits(noisy), y[rows].repeat(len(regimes), 1))).backward()
        with torch.no_grad():  # AdamW has one decay for a whole tensor, and here each model has its own
            kept = 1 - rate * decay
            for weight in (embed, both, head):
                weight.mul_(kept)
        optimizer.step()

    replay, epochs_done = Graphed(step), 0

    def train() -> torch.Tensor:
        nonlocal epochs_done
        for _ in range(epochs):
            rate.fill_(config.learning_rate * (1 + math.cos(math.pi * epochs_done / config.epochs)) / 2)
            order = torch.rand(seeds, len(x), device=device).argsort()
            for batch in order.split(size, dim=1)[: len(x) // size]:
                rows.copy_(batch)
                replay()
            epochs_done += 1
            with torch.inference_mode():
                scores = logits(test_x.expand(models, -1, -1))
                functional.cross_entropy(scores, test_y.expand(models, -1))
                accuracy = (scores.argmax(1) == test_y).float().mean(1)
        return accuracy

    return train


def boolean_sweep(
    config: BooleanConfig, splits: Sequence[Sequence[np.ndarray]], epochs: int
) -> Callable[[], torch.Tensor]:
    """Trains a net on each `(x, y, valid_x, valid_y)` for `epochs` a call, and returns the validation losses.

    The gradient is written by hand, as jaxbil's is, which is faster than autograd. Each net has its own rows, but
    all shuffle them alike, so that a batch is one gather of whole rows of [examples, models, inputs].
    """
    device, models, size = torch_device(), len(splits), config.batch_size
    x, y, valid_x, valid_y = (
        torch.as_tensor(np.stack(arrays, axis=1), device=device).float() for arrays in zip(*splits, strict=True)
    )
    (examples, _, inputs), hidden = x.shape, config.hidden[0]
    w1 = stacked_weights(models, inputs, hidden, fan_in=inputs)
    b1 = stacked_weights(models, 1, hidden, fan_in=inputs)
    w2 = stacked_weights(models, 1, hidden)
    optimizer = torch.optim.Adam([w1, b1, w2], config.learning_rate, fused=True, capturable=on_gpu())
    order = torch.randperm(examples, device=device)

    @torch.no_grad()
    def step(rows: torch.Tensor, labels: torch.Tensor) -> None:
        """`rows` is [models, examples, inputs], and `labels` [models, 1, examples]."""
        activations = torch.baddbmm(b1, rows, w1).relu_()
        errors = w2.bmm(activations.mT).sigmoid_().sub_(labels).div_(size)
        w2.grad = errors.bmm(activations)
        gated = activations.sign_().mul_(errors.mT)
        w1.grad = rows.mT.bmm(gated).mul_(w2)
        b1.grad = gated.sum(1, keepdim=True).mul_(w2)
        optimizer.step()

    def epoch() -> None:
        for batch in order.split(size)[: examples // size]:
            step(x.index_select(0, batch).transpose(0, 1), y.index_select(0, batch).permute(1, 2, 0))

    # One graph holds all the steps, since on a GPU a step is shorter than a call from Python.
    replay = Graphed(epoch) if on_gpu() else epoch

    @torch.no_grad()
    def train() -> torch.Tensor:
        for _ in range(epochs):
            order.copy_(torch.randperm(examples, device=device))
            replay()
            logits = w2.bmm(torch.baddbmm(b1, valid_x.transpose(0, 1), w1).relu_().mT)
            losses = functional.binary_cross_entropy_with_logits(logits, valid_y.permute(1, 2, 0), reduction="none")
        return losses.mean((1, 2))

    return train
