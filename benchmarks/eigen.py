"""`decompose` against dense PyTorch, SciPy's Lanczos and the first release, with its errors against float64.

The part `real` downloads SmolLM2-135M, and fits its layers on tinystories/train.jsonl.gz in JAXBIL_DATA_DIR.
"""

import argparse
import contextlib
import functools
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from eigen_baselines import GPU_BATCH, Pairs, Truth, dense_baselines, scipy_eigenpairs
from eigen_forms import HIDDEN, WIDTH, gaussian, spiked, trained
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target
from release import FIRST_RELEASE, unpacked

import jaxbil
from jaxbil import Interaction
from jaxbil.classifiers.datasets.catalog import data_folder

OUTPUTS = 768
ALL_OUTPUTS = 8192
GOAL_SECONDS = 5  # for the top 2 of all of them on a GPU
DEFAULT_RANK = 60
HASTY = 0.01  # a risk at which the residuals alone decide when to stop
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
REAL_LAYERS = (5, 15, 25)
FORMS_SCRIPT = Path(__file__).with_name("eigen_forms.py").resolve()


def sampled(outputs: int, count: int) -> np.ndarray:
    """Spread over all outputs, so that every part of a long call is checked."""
    return np.linspace(0, outputs - 1, min(count, outputs)).round().astype(int)


def baseline_outputs(width: int) -> int:
    """A baseline's time per output does not depend on how many there are."""
    return GPU_BATCH if on_gpu() or width < WIDTH else 16


def compare(
    name: str,
    ours: float,
    baselines: Mapping[str, Callable[[], Pairs]],
    times: Mapping[str, list[float]],
    truth: Truth,
    goal: float | None = None,
) -> None:
    """`ours` is in seconds an output. The `goal` is against the first baseline."""
    for number, (baseline, solve) in enumerate(baselines.items()):
        pairs = solve()
        theirs = statistics.median(times[baseline]) / len(pairs[0])
        print(f"  {baseline}: {theirs * 1e3:.2f} ms an output, error {truth.errors(*pairs)[0]:.1e}")
        wanted = goal if number == 0 else None
        ratio = theirs / ours
        target(f"  {name}: against {baseline}", f"{ratio:.1f}x", wanted and f"{wanted}x", ratio >= (wanted or 0))


def report_errors(name: str, spectrum: jaxbil.Spectrum, outputs: np.ndarray, truth: Truth) -> None:
    error, residual = truth.errors(np.asarray(spectrum.values[outputs]), np.asarray(spectrum.vectors[outputs]))
    right = bool(spectrum.converged.all()) and max(error, residual) <= 1e-3
    target(f"  {name}: worst error, residual of {len(outputs)}", f"{error:.1e}, {residual:.1e}", "1e-3", right)


def default_rank(width: int, features: int, goal: float, checked: int) -> None:
    """One cold call, with its composing, compiling and table. The baselines run before and after it."""
    rng = np.random.default_rng(3)
    shapes = [(4 * width, width), (4 * width, width), (width, 4 * width), (features, width)]
    *factors, encoder = (rng.standard_normal(shape, np.float32) for shape in shapes)
    layer = Interaction(*factors)
    outputs = sampled(features, checked)
    few = np.resize(outputs, baseline_outputs(width))
    baselines = dense_baselines(layer.compose(after=encoder[few]), DEFAULT_RANK)
    before = in_turns(baselines, 3)
    spectra = []
    took = seconds(lambda: spectra.append(jaxbil.decompose(layer.compose(after=encoder), DEFAULT_RANK, progress=False)))
    after = in_turns(baselines, 2)

    name = f"Top {DEFAULT_RANK} of {features}, width {width}"
    print(f"\n{name}: {took:.1f} s in all, {took / features * 1e3:.2f} ms an output")
    truth = Truth(layer, outputs, encoder)
    compare(name, took / features, baselines, {key: before[key][1:] + after[key] for key in before}, truth, goal)
    report_errors(name, spectra[0], outputs, truth)


def race(
    name: str, form: Interaction, k: int = 2, *, checked: int, rounds: int, goal: float | None = None, all_ways: bool
) -> None:
    """`all_ways` adds `eigsh`, and a hasty call."""
    outputs = sampled(form.n_outputs, checked)
    few = form.select(np.resize(outputs, baseline_outputs(form.n_inputs)))
    ours = functools.partial(jaxbil.decompose, form, k, progress=False)
    spectra = []
    first_call = seconds(lambda: spectra.append(ours()))
    baselines = dense_baselines(few, k)
    contenders: dict[str, Callable[[], object]] = {"jaxbil": ours}
    if all_ways:
        baselines["eigsh"] = functools.partial(scipy_eigenpairs, few, k)
        contenders["hasty"] = lambda: ours(risk=HASTY)
    in_turns(baselines, 1)  # loads their kernels
    times = in_turns({**contenders, **baselines}, rounds)
    each = {key: statistics.median(times[key]) / form.n_outputs for key in contenders}

    truth = Truth(form, outputs)
    shape = ", ".join(f"{size:.2f}" for size in (truth.sizes / truth.sizes[:, :1]).mean(0)[:4])
    print(f"\n{name}, k={k}, {form.n_outputs} outputs; mean spectrum {shape}")
    for key, took in each.items():
        print(f"  {key}: {took * 1e3:.2f} ms an output")
    print(f"  The first call, which may compile: {first_call / form.n_outputs * 1e3:.2f} ms an output")
    compare(name, each["jaxbil"], baselines, times, truth, goal)
    report_errors(name, spectra[0], outputs, truth)


def real_layers(run: Callable[..., None]) -> None:
    """The outputs are each fitted MLP's own."""
    lm = jaxbil.load_transformer(REAL_MODEL)
    text = data_folder("tinystories") / "train.jsonl.gz"
    for layer in REAL_LAYERS:
        run(f"SmolLM2, layer {layer}", jaxbil.fit_quadratic(lm, layer, text).form)


def top_two_of_all(checked: int, timed: int = ALL_OUTPUTS) -> None:
    """The goal is for a GPU. A CPU takes minutes, so there fewer outputs may be `timed`, and their time scaled up."""
    name, form = f"Top 2 of {ALL_OUTPUTS}", gaussian(timed)
    spectra = []
    first_call, took = (seconds(lambda: spectra.append(jaxbil.decompose(form, 2, progress=False))) for _ in range(2))
    whole = took * ALL_OUTPUTS / timed
    goal = f"{GOAL_SECONDS} s" if on_gpu() else None
    target(f"{name}: time, once compiled", f"{whole:.1f} s", goal, whole <= GOAL_SECONDS)
    print(f"  {timed} outputs took {took:.1f} s, and {first_call:.1f} s in the first call, which may compile")

    outputs = sampled(timed, checked)
    baselines = dense_baselines(form.select(np.resize(outputs, baseline_outputs(WIDTH))), 2)
    in_turns(baselines, 1)  # loads their kernels
    truth = Truth(form, outputs)
    compare(name, took / timed, baselines, in_turns(baselines, 1), truth)
    report_errors(name, spectra[0], outputs, truth)


def against_first_release(rounds: int) -> None:
    """Fresh processes take turns, and each times a call that need not compile."""
    with tempfile.TemporaryDirectory() as scratch:
        released = unpacked(FIRST_RELEASE, Path(scratch, "released"))
        for kind in ("gaussian", "spiked"):
            # With -c, Python imports from the working directory first.
            command = ["-c", FORMS_SCRIPT.read_text(), kind, str(OUTPUTS)]
            times = []
            for _ in range(rounds):
                with contextlib.chdir(released):
                    before = float(peak_bytes(command)[1])
                times.append([before, float(peak_bytes(command)[1])])
            before, now = np.median(times, axis=0) / OUTPUTS
            print(f"\n{kind}: {now * 1e3:.2f} ms an output, and {before * 1e3:.2f} ms at commit c16c109")
            target(f"  Top 2, {kind}: against commit c16c109", f"{before / now:.2f}x", "1x", before >= now)


def scale() -> None:
    sizes = (OUTPUTS, ALL_OUTPUTS)
    peak, printed = peak_bytes([str(FORMS_SCRIPT), "gaussian", *map(str, sizes)])
    small, large = (float(took) / size for took, size in zip(printed.split(), sizes, strict=True))
    print(f"\nGaussian, k=2: {small * 1e3:.2f} ms an output for {sizes[0]}, {large * 1e3:.2f} ms for {sizes[1]}")
    target("  Time per output, many against few", f"{large / small:.2f}x", "under 1.2x", large < 1.2 * small)
    target(f"  Peak host memory, {ALL_OUTPUTS} outputs", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)


def misses() -> None:
    """How often the solver overlooks an eigenvalue. Each output is a Gaussian form's spectrum, shuffled."""
    rng = np.random.default_rng(2)
    spectra = np.tile(Truth(gaussian(128), np.arange(128)).values, (ALL_OUTPUTS // 128, 1))
    basis = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
    form = Interaction(basis, basis, rng.permuted(spectra, axis=1))
    expected = -np.sort(-np.abs(spectra))[:, :2]
    print(f"\nOutputs, of {ALL_OUTPUTS}, with an eigenvalue off by more than 1e-3 of the top")
    for label, options in ((f"risk={HASTY}", {"risk": HASTY}), ("the default risk", {})):
        found = jaxbil.decompose(form, 2, method="iterative", progress=False, **options).values
        errors = (np.abs(np.abs(found) - expected) / expected[:, :1]).max(1)
        missed = int(np.sum(errors > 1e-3))
        print(f"  With {label}, the worst error is {errors.max():.1e}")
        target(f"  Overlooked eigenvalues with {label}", str(missed), None if options else "none", not missed)


def extras() -> None:
    form = gaussian(ALL_OUTPUTS)
    dictionary = np.random.default_rng(1).standard_normal((32_768, WIDTH), np.float32)
    print(f"\nFrobenius norms of {ALL_OUTPUTS} outputs: {seconds(lambda: jaxbil.frobenius_norm(form)):.1f} s")
    features = gaussian(WIDTH).compose(after=dictionary)
    print(f"Those of {len(dictionary)} composed features: {seconds(lambda: jaxbil.frobenius_norm(features)):.1f} s")
    took = seconds(lambda: jaxbil.strongest_interactions(form, 0, dictionary))
    print(f"Strongest pairs among {len(dictionary)} directions: {took:.1f} s")


def quick() -> None:
    checks = "16 outputs checked"
    reduced(checks if on_gpu() else f"scaled up from {OUTPUTS} outputs, and {checks}")
    top_two_of_all(checked=16, timed=ALL_OUTPUTS if on_gpu() else OUTPUTS)
    reduced(checks)
    if on_gpu():
        default_rank(WIDTH, 4096, 3, checked=16)
    default_rank(512, 2048, 2.5, checked=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checked", type=int, default=256, help="outputs to compare with float64")
    parser.add_argument("--quick", action="store_true", help="about two minutes, with no network")

    def run(*given: Any, all_ways: bool = True, **more: Any) -> None:
        race(*given, checked=options.checked, rounds=options.rounds, all_ways=all_ways, **more)

    # The parts that start processes come first, while this one holds no device memory.
    parts: dict[str, Callable[[], object]] = {
        "scale": scale,
        "release": lambda: against_first_release(options.rounds),
        "default": lambda: default_rank(WIDTH, 4096, 3, options.checked),
        "default-512": lambda: default_rank(512, 2048, 2.5, options.checked),
        "real": lambda: real_layers(run),
        "gaussian": lambda: run("Gaussian weights", gaussian(OUTPUTS)),
        "spiked": lambda: run("Two leaders at twice the rest", spiked(OUTPUTS)),
        "trained": lambda: run("Trained weights", trained(OUTPUTS)),
        "whole": lambda: run("Whole spectra", gaussian(baseline_outputs(WIDTH)), WIDTH, goal=1, all_ways=False),
        "misses": misses,
        "extras": extras,
        "goal": lambda: top_two_of_all(options.checked),
    }
    parser.add_argument("--only", nargs="+", choices=parts)
    options = parser.parse_args()
    print(f"{hardware()}; width {WIDTH} and hidden {HIDDEN}, unless a part says otherwise")
    if options.quick:
        return quick()
    for name, part in parts.items():
        if name in (options.only or parts) and (name != "goal" or options.only or on_gpu()):
            part()


if __name__ == "__main__":
    main()
