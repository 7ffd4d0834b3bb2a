"""A random checkpoint of fw-medium's shape: the memory to load it, and its forward pass against eager PyTorch."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target, torch_device
from safetensors.torch import save_file
from torch.nn import functional

import jaxbil
from jaxbil.language.model.families.bilinear import Bilinear

CONFIG = Bilinear(layers=16, heads=16, context=512, width=1024, hidden=4096, vocabulary=32_000).config()
BATCHES = [(1, 128), (2, 512)]  # rows and tokens a row
GPU_BATCHES = [(1, 128), (8, 512)]
Weights = dict[str, torch.Tensor]


def random_weights() -> Weights:
    shapes = dict.fromkeys(("transformer.wte.weight", "lm_head.weight"), (CONFIG.n_vocab, CONFIG.d_model))
    for layer in range(CONFIG.n_layer):
        shapes.update({f"transformer.h.{layer}.{name}": shape for name, shape in CONFIG.layer_shapes().items()})
    torch.manual_seed(0)
    return {
        name: torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else 1e4 ** -(torch.arange(*shape) / shape[0])
        for name, shape in shapes.items()
    }


def write(folder: Path, weights: Weights) -> Path:
    folder.mkdir()
    settings = {key: value for key, value in CONFIG.summary().items() if key != "n_vocab"}
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(weights, folder / "model.safetensors")
    return folder


def normed(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, (CONFIG.d_model,), eps=1e-8)


def torch_block(weights: Weights, index: int, x: torch.Tensor, n_layer: int = CONFIG.n_layer) -> list[torch.Tensor]:
    """The residual stream after the block, and its MLP's input and output."""
    (rows, length, _), layer = x.shape, f"transformer.h.{index}."
    angles = torch.arange(length, device=x.device)[:, None] * weights[layer + "attn.rotary.inv_freq"]
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)

    def rotate(vectors: torch.Tensor) -> torch.Tensor:
        first, second = vectors.chunk(2, dim=-1)
        return vectors * cos + torch.cat([-second, first], dim=-1) * sin

    heads = functional.linear(normed(x), weights[layer + "attn.qkv.weight"]).view(rows, length, 3, CONFIG.n_head, -1)
    query, key, value = heads.permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
    attended = functional.linear(mixed.transpose(1, 2).reshape(x.shape), weights[layer + "attn.o.weight"])
    x = x.add(attended, alpha=(2 * n_layer) ** -0.5)
    left, right = functional.linear(mlp_in := normed(x), weights[layer + "mlp.w.weight"]).chunk(2, dim=-1)
    mlp_out = functional.linear(left * right, weights[layer + "mlp.p.weight"])
    return [x + mlp_out, mlp_in, mlp_out]


@torch.inference_mode()
def torch_forward(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    x = weights["transformer.wte.weight"][tokens]
    for index in range(CONFIG.n_layer):
        x = torch_block(weights, index, x)[0]
    return functional.linear(normed(x), weights["lm_head.weight"])


def memory(label: str, folder: Path, size: int, imports: int) -> None:
    code = "import sys, jax, jaxbil; jax.block_until_ready(jaxbil.load_transformer(sys.argv[1]).weights())"
    extra = peak_bytes(["-c", code, str(folder)])[0] - imports
    target(f"Peak to load {size / 1e9:.2f} GB, {label}", f"{extra / size:.2f}x", "under 2x", extra < 2 * size)


def memories(folder: Path, weights: Weights, size: int) -> None:
    halved = write(folder.with_name("bfloat16"), {name: weight.bfloat16() for name, weight in weights.items()})
    imports = peak_bytes(["-c", "import jax, jaxbil; jax.devices()"])[0]
    memory("float32", folder, size, imports)
    memory("bfloat16", halved, size // 2, imports)
    jaxbil.save_model(jaxbil.load_transformer(folder), folder.with_name("converted"))
    memory("converted", folder.with_name("converted"), size, imports)


def race(folder: Path, weights: Weights, rows: int, length: int, rounds: int) -> None:
    lm, tokens = jaxbil.load_transformer(folder), np.random.default_rng(0).integers(0, CONFIG.n_vocab, (rows, length))
    on_device = torch.as_tensor(tokens, device=torch_device())
    first_call = seconds(lambda: lm(tokens))
    difference = np.abs(np.asarray(lm(tokens)) - torch_forward(weights, on_device).cpu().numpy()).max()
    times = in_turns({"jaxbil": lambda: lm(tokens), "torch": lambda: torch_forward(weights, on_device)}, rounds)
    ours, theirs = (statistics.median(took) for took in times.values())
    print(f"\n{rows} x {length} tokens: PyTorch {theirs * 1e3:.1f} ms, jaxbil {ours * 1e3:.1f} ms")
    print(f"  The first call, which compiles, took {first_call:.1f} s")
    print(f"  Largest difference between the logits: {difference:.1e}")
    target(f"  Forward pass of {rows} x {length} tokens: speed-up", f"{theirs / ours:.2f}x", "1x", ours <= theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["memory", "forward"])
    parser.add_argument("--quick", action="store_true", help="the forward pass alone, for three rounds")
    options = parser.parse_args()
    batches = GPU_BATCHES if on_gpu() else BATCHES
    if options.quick:
        reduced("three rounds")
        options.only = "forward"
        options.rounds = 3
        batches = batches if on_gpu() else batches[:1]
    weights = random_weights()
    size = sum(weight.nbytes for weight in weights.values())
    print(f"{hardware()}; {size / 4e6:.0f}M parameters\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(Path(scratch, "float32"), weights)
        if options.only != "forward":
            memories(folder, weights, size)
        if options.only != "memory":
            weights = {name: weight.to(torch_device()) for name, weight in weights.items()}
            for rows, length in batches:
                race(folder, weights, rows, length, options.rounds)


if __name__ == "__main__":
    main()
