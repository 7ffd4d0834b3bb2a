"""`decompose` against building each matrix and calling `torch.linalg.eigh`, at width 1,024 and hidden 4,096."""

import argparse
import functools
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from eigen_forms import HIDDEN, WIDTH, gaussian, spiked, trained
from measure import hardware, in_turns, on_gpu, peak_bytes, seconds, target, to_torch
from scipy.linalg import eigvalsh

import jaxbil
from jaxbil import Interaction

OUTPUTS = 768
DENSE_OUTPUTS = 16  # the dense time per output does not depend on how many there are
BATCH = 8
GPU_BATCH = 64  # a GPU needs more matrices at once to be busy
HASTY = 0.01  # a risk at which the residuals alone decide when to stop
ALL_OUTPUTS = 8192


def torch_dense(form: Interaction, k: int) -> np.ndarray:
    return torch_eigenpairs(form, k)[0].cpu().numpy()


def torch_eigenpairs(form: Interaction, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    left, right, out = (to_torch(array) for array in (form.left, form.right, form.out))
    columns, kept = left.T.contiguous(), []
    for weights in out.split(GPU_BATCH if on_gpu() else BATCH):
        matrices = torch.stack([(columns * row) @ right for row in weights])
        values, vectors = torch.linalg.eigh((matrices + matrices.mT) / 2)
        order = values.abs().argsort(descending=True)[:, :k]
        kept.append((values.take_along_dim(order, 1), vectors.take_along_dim(order[:, None], 2)))
    return torch.cat([values for values, _ in kept]), torch.cat([vectors.mT for _, vectors in kept])


@functools.partial(jax.jit, static_argnames="k")
def jax_eigenpairs(form: Interaction, k: int) -> tuple[jax.Array, jax.Array]:
    """The dense method again, through JAX's batched `eigh`, which on a GPU is the faster of the two."""
    matrices = jax.lax.map(lambda row: (form.left.T * row) @ form.right, form.out)
    values, vectors = jnp.linalg.eigh(matrices)
    order = jnp.argsort(-jnp.abs(values))[:, :k]
    return jnp.take_along_axis(values, order, 1), jnp.take_along_axis(vectors.mT, order[..., None], 1)


def dense_outputs() -> int:
    return GPU_BATCH if on_gpu() else DENSE_OUTPUTS


def exact_values(form: Interaction, outputs: int) -> np.ndarray:
    """Every eigenvalue of the first outputs, ascending, in float64."""
    left, right, out = (np.asarray(array, np.float64) for array in (form.left, form.right, form.out[:outputs]))
    matrices = ((left.T * row) @ right for row in out)
    return np.stack([eigvalsh((matrix + matrix.T) / 2) for matrix in matrices])


def worst_error(found: np.ndarray, exact: np.ndarray) -> float:
    """Over the outputs that both have, relative to the top |eigenvalue|: in rank by size, and in signed value."""
    found, exact = np.asarray(found)[: len(exact)], exact[: len(found)]
    sizes = -np.sort(-np.abs(exact))
    in_rank = np.abs(np.abs(found) - sizes[:, : found.shape[1]])
    in_value = np.abs(found[..., None] - exact[:, None]).min(-1)
    return float(np.max(np.maximum(in_rank, in_value) / sizes[:, :1]))


def race(name: str, form: Interaction, k: int, goal: float | None, checked: int, rounds: int) -> None:
    few = form.select(slice(dense_outputs()))
    ours = functools.partial(jaxbil.decompose, form, k, progress=False)
    spectra: list[jaxbil.Spectrum] = []
    first_call = seconds(lambda: spectra.append(ours()))
    baseline = torch_dense(few, k)
    contenders = {"jaxbil": ours, "torch": lambda: torch_dense(few, k)}
    if k < WIDTH:
        contenders["hasty"] = lambda: spectra.append(ours(risk=HASTY))
    if on_gpu():
        contenders["batched"] = functools.partial(jax_eigenpairs, few, k)
        batched_values = np.asarray(jax_eigenpairs(few, k)[0])  # also compiles
    times = in_turns(contenders, rounds)
    outputs = {"torch": few.n_outputs, "batched": few.n_outputs}
    each = {name: statistics.median(times[name]) / outputs.get(name, form.n_outputs) for name in times}

    exact = exact_values(form, max(checked, DENSE_OUTPUTS))
    error, sizes = worst_error(np.asarray(spectra[0].values), exact), -np.sort(-np.abs(exact))
    shape = ", ".join(f"{size:.2f}" for size in (sizes / sizes[:, :1]).mean(0)[:4])
    print(f"\n{name}, k={k}, {form.n_outputs} outputs; mean spectrum {shape}")
    print(f"  PyTorch {each['torch'] * 1e3:8.2f} ms an output, error {worst_error(baseline, exact):.1e}")
    if on_gpu():
        print(f"  JAX eigh{each['batched'] * 1e3:8.2f} ms an output, error {worst_error(batched_values, exact):.1e}")
    print(f"  jaxbil  {each['jaxbil'] * 1e3:8.2f} ms an output, error {error:.1e}")
    if "hasty" in each:
        missed = worst_error(np.asarray(spectra[-1].values), exact)
        about = f"with risk={HASTY}: {each['torch'] / each['hasty']:.1f}x"
        print(f"  jaxbil  {each['hasty'] * 1e3:8.2f} ms an output, error {missed:.1e}, {about}")
    print(f"  The first call, which may compile, took {first_call / form.n_outputs * 1e3:.2f} ms an output.")
    ratio = each["torch"] / each["jaxbil"]
    target(f"  {name}: speed-up", f"{ratio:.1f}x", f"{goal}x" if goal else None, ratio >= (goal or 0))
    if on_gpu():
        target(f"  {name}: against batched cuSOLVER", f"{each['batched'] / each['jaxbil']:.1f}x", None, True)
    target(f"  {name}: worst error over {len(exact)} outputs", f"{error:.1e}", "1e-3", error <= 1e-3)


def scale() -> None:
    sizes = (OUTPUTS, ALL_OUTPUTS)
    peak, printed = peak_bytes([str(Path(__file__).with_name("eigen_forms.py")), *map(str, sizes)])
    small, large = (float(took) / size for took, size in zip(printed.split(), sizes, strict=True))
    print(f"\nGaussian, k=2: {small * 1e3:.2f} ms an output for {sizes[0]}, {large * 1e3:.2f} ms for {sizes[1]}")
    target("  Time per output, many against few", f"{large / small:.2f}x", "under 1.2x", large < 1.2 * small)
    target(f"  Peak host memory, {ALL_OUTPUTS} outputs", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)


def misses() -> None:
    """How often the solver overlooks an eigenvalue. Each output is a Gaussian form's spectrum, shuffled."""
    rng = np.random.default_rng(2)
    spectra = np.tile(exact_values(gaussian(128), 128), (ALL_OUTPUTS // 128, 1))
    basis = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
    form = Interaction(basis, basis, rng.permuted(spectra, axis=1))
    expected = -np.sort(-np.abs(spectra))[:, :2]
    print(f"\nOutputs, of {ALL_OUTPUTS}, with an eigenvalue off by more than 1e-3 of the top")
    for label, options in ((f"risk={HASTY}", {"risk": HASTY}), ("default", {})):
        found = jaxbil.decompose(form, 2, method="iterative", progress=False, **options).values
        errors = (np.abs(np.abs(found) - expected) / expected[:, :1]).max(1)
        print(f"  {label}: {np.sum(errors > 1e-3)}, worst error {errors.max():.1e}", flush=True)


def extras() -> None:
    form = gaussian(ALL_OUTPUTS)
    dictionary = np.random.default_rng(1).standard_normal((32_768, WIDTH), np.float32)
    print(f"\nFrobenius norms of {ALL_OUTPUTS} outputs: {seconds(lambda: jaxbil.frobenius_norm(form)):.1f} s")
    took = seconds(lambda: jaxbil.strongest_interactions(form, 0, dictionary))
    print(f"Strongest pairs among {len(dictionary)} directions: {took:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checked", type=int, default=256, help="outputs to compare with float64")
    parts = ["scale", "gaussian", "spiked", "trained", "whole", "misses", "extras"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    run = functools.partial(race, checked=options.checked, rounds=options.rounds)
    print(f"{hardware()}; width {WIDTH}, hidden {HIDDEN}")
    if "scale" in options.only:
        scale()  # first, while this process holds no device memory
    if "gaussian" in options.only:
        run("Gaussian weights", gaussian(OUTPUTS), 2, 10)
    if "spiked" in options.only:
        run("Two leaders at twice the rest", spiked(OUTPUTS), 2, 30)
    if "trained" in options.only:
        run("Trained weights", trained(OUTPUTS), 2, None)
    if "whole" in options.only:
        run("Whole spectra", gaussian(dense_outputs()), WIDTH, 1)
    if "misses" in options.only:
        misses()
    if "extras" in options.only:
        extras()


if __name__ == "__main__":
    main()
