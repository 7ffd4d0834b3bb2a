"""The circuit analysis at fw-medium's layer shapes: its pass over text, its memory, and the study's method."""

import argparse
import statistics
from pathlib import Path

import numpy as np
import torch
from eigen_baselines import torch_eigenpairs
from language_layer import CONTEXT, WIDTH, K, random_site, rank_2_tally, texts
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target, to_torch
from transformer import torch_block

from jaxbil import decompose
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.circuits.tally import Tally
from jaxbil.language.saes.sae import sparse_codes

FEATURES, TOKENS = 8192, 8192
FEW_FEATURES = 256  # for the whole analysis: the dense method takes half an hour over all
QUICK_FEATURES = 32  # on a CPU
STUDY_TOKENS = 1_572_864


def fill(site: Site, tally: Tally) -> None:
    for batch in site.batches(texts(TOKENS)):
        tally.add(Observation(site, batch))


def overhead(site: Site, rounds: int) -> None:
    rows = [batch.tokens for batch in site.batches(texts(TOKENS))]
    plain, full = rank_2_tally(site), rank_2_tally(site, examples=True)
    sae_out = site.dictionaries[0].sae
    contenders = {
        "forward": lambda: [sparse_codes(sae_out, site.lm.activations(tokens, "mlp-out", 0)) for tokens in rows],
        "correlation": lambda: fill(site, plain),
        "contexts": lambda: fill(site, full),
    }
    took = {name: statistics.median(times[1:]) for name, times in in_turns(contenders, rounds + 1).items()}
    print(f"\n{TOKENS} tokens: the forward pass and SAE encoding take {took['forward']:.3f} s")
    ratio = took["correlation"] / took["forward"]
    target("Rank-2 pass against forward pass and encoding", f"{ratio:.2f}x", "1.25x or less", ratio <= 1.25)
    target("The same with the input SAE and all contexts", f"{took['contexts'] / took['forward']:.2f}x", None, True)


def memory() -> None:
    few, many = (
        peak_bytes([str(Path(__file__).with_name("language_layer.py")), str(n)])[0] for n in (TOKENS, 10 * TOKENS)
    )
    print(f"\nPeak host memory: {few / 1e9:.2f} GB for {TOKENS} tokens, {many / 1e9:.2f} GB for ten times as many")
    target("Peak memory at ten times the tokens", f"{many / few:.2f}x", "under 1.1x", many < 1.1 * few)


@torch.inference_mode()
def torch_pass(site: Site, values: torch.Tensor, vectors: torch.Tensor) -> np.ndarray:
    """r at rank 2 for the first features, from float64 sums over their active tokens."""
    weights = {name: to_torch(weight) for name, weight in site.lm.weights().items()}
    encoder = to_torch(site.outputs.readout)
    sums = torch.zeros(len(values), 6, dtype=torch.float64, device=encoder.device)
    for batch in site.batches(texts(TOKENS)):
        _, x, y = torch_block(weights, 0, weights["transformer.wte.weight"][batch.tokens], n_layer=1)
        top = (y[:, 1:].flatten(0, 1) @ encoder.T).topk(K)
        token, slot = ((top.values > 0) & (top.indices < len(values))).nonzero(as_tuple=True)
        feature, true = top.indices[token, slot], top.values[token, slot].double()
        guess = (
            (values[feature] * (vectors[feature] @ x[:, 1:].flatten(0, 1)[token, :, None])[..., 0] ** 2).sum(1).double()
        )
        sums.index_add_(
            0, feature, torch.stack([torch.ones_like(true), true, guess, true**2, guess**2, true * guess], 1)
        )
    n, a, b, aa, bb, ab = sums.T
    return ((n * ab - a * b) / ((n * aa - a**2) * (n * bb - b**2)).sqrt()).cpu().numpy()


def whole(site: Site, features: int) -> None:
    form, found = site.form.select(slice(features)), {}
    decompose(form, 2, progress=False)  # compiles
    ours = [seconds(lambda: found.setdefault("spectrum", decompose(form, 2, progress=False)))]
    eigenpairs = Eigenpairs(found["spectrum"], (1, 2), np.arange(features))
    tally = Tally(site, eigenpairs, examples=False)
    fill(site, Tally(site, eigenpairs, examples=False))  # compiles
    ours.append(seconds(lambda: fill(site, tally)))
    if on_gpu():
        torch_pass(site, *torch_eigenpairs(form.select(slice(2)), 2))  # loads its kernels
    theirs = [seconds(lambda: found.update(pairs=torch_eigenpairs(form, 2)))]
    theirs.append(seconds(lambda: found.update(r=torch_pass(site, *found["pairs"]))))
    gaps = np.abs(tally.state.correlations(eigenpairs)["r_rank_2"] - found["r"])
    print(f"\nThe whole rank-2 analysis of {features} features on {TOKENS} tokens")
    for name, (solving, reading) in (("PyTorch", theirs), ("jaxbil", ours)):
        scaled = (solving * FEATURES / features + reading * STUDY_TOKENS / TOKENS) / 60
        print(f"  {name:8} eigenpairs {solving:6.2f} s, text {reading:6.3f} s; {scaled:.1f} min at the study's size")
    print(f"  Difference in r: median {gaps.median():.0e}, largest {gaps.max():.0e}")
    target("  Whole analysis against dense `eigh` in PyTorch", f"{sum(theirs) / sum(ours):.1f}x", None, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["memory", "overhead", "whole"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--quick", action="store_true", help="only the whole analysis, against PyTorch")
    options = parser.parse_args()
    features = FEW_FEATURES
    if options.quick:
        options.only = ["whole"]
        features = FEW_FEATURES if on_gpu() else QUICK_FEATURES
        reduced(f"{features} features")
    print(f"{hardware()}; one layer of width {WIDTH}, {FEATURES} features, k {K}, rows of {CONTEXT}")
    if "memory" in options.only:
        memory()  # first, while this process holds no device memory
    site = random_site(FEATURES)
    if "overhead" in options.only:
        overhead(site, options.rounds)
    if "whole" in options.only:
        whole(site, features)


if __name__ == "__main__":
    main()
