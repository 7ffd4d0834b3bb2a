"""`jaxbil train` from the start of Python to the page, against commit 478d9a1, and a planted regression."""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measure import hardware, reduced, target
from release import SECOND_RELEASE, timed_command, unpacked

import jaxbil

HERE = Path(__file__).parents[1]
CONFIG = HERE / "configs" / "vision.py"
PLANTED = {("dose", "age"): 0.6, ("dose", ""): 2.0, ("weight", "weight"): -15.0, ("height", ""): -0.8}


class Timed(NamedTuple):
    whole: float
    training: float

    @property
    def outside(self) -> float:
        return self.whole - self.training


def train(source: Path, out: Path, variant: str, *options: object) -> Timed:
    """Compiled programs are kept beside the run, so that only the first of these commands compiles them."""
    shutil.rmtree(out, ignore_errors=True)
    least = "0" if source == HERE else "0.1"  # as each version sets it for its own cache
    cache = {"JAX_COMPILATION_CACHE_DIR": f"{out}-compiled", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": least}
    whole = timed_command(source, ["train", "--config", f"{CONFIG}{variant}", *options, "--out", out], **cache)
    return Timed(whole, json.loads((out / "results.json").read_text())["train_seconds"])


def race(scratch: Path, rounds: int, variant: str, *options: object) -> list[list[Timed]]:
    """The release's times and this version's: first with nothing compiled, then the medians with the programs kept."""
    sources = {"before": scratch / "released", "now": HERE}
    for source in sources.values():
        compileall.compile_dir(source / "jaxbil", quiet=1)  # as installing a package does
    times = []
    for number in range(1 + rounds):
        times.append([train(source, scratch / name, variant, *options) for name, source in sources.items()])
        both = "; ".join(f"{whole:.1f} s, of which {training:.1f} s training" for whole, training in times[-1])
        print(f"{SECOND_RELEASE} and this version{'' if number else ', with nothing compiled'}: {both}", flush=True)
    return [times[0], [Timed(*median) for median in np.median(times[1:], 0)]]


def grid(scratch: Path, rounds: int, epochs: int) -> None:
    cold, (before, now) = race(scratch, rounds, "", f"--config.epochs={epochs}")
    ratio = now.outside / before.outside
    measured = f"{now.outside:.1f} s against {before.outside:.1f} s, {ratio:.2f}x"
    target("20 MNIST models, outside training", measured, "0.33x or less", ratio <= 1 / 3)
    target("  The same with nothing compiled", f"{cold[1].outside / cold[0].outside:.2f}x", None, True)
    ratio = now.training / before.training
    target("  Their training", f"{ratio:.2f}x", "1x or less", ratio <= 1)

    old, new = (jaxbil.load_runs(scratch / name) for name in ("before", "now"))
    weights = [
        (old.weights(**where), new.weights(**where)) for where in old.table[["regime", "seed"]].to_dict("records")
    ]
    change = max(np.abs(first[name] - second[name]).max() for first, second in weights for name in first)
    target("  The largest change in a weight", f"{change:.1e}", "0", change == 0)
    ranks = ["effective_rank_embed", "effective_rank_input"]
    change = (new.table[ranks] / old.table[ranks] - 1).abs().max(axis=None)
    target("  The largest relative change in a rank", f"{change:.1e}", "under 1e-4", change < 1e-4)


def demo(scratch: Path, rounds: int) -> None:
    cold, (before, now) = race(scratch, rounds, ":quick")
    ratio = now.whole / before.whole
    measured = f"{now.whole:.1f} s against {before.whole:.1f} s, {ratio:.2f}x"
    target("The whole of vision.py:quick", measured, "0.5x or less", ratio <= 0.5)
    target("  The same with nothing compiled", f"{cold[1].whole / cold[0].whole:.2f}x", None, True)


def whole_grid(scratch: Path) -> None:
    """On random images of MNIST's size. An accelerator trains all 100 epochs, which would take a CPU half an hour."""
    rng = np.random.default_rng(0)
    templates = rng.integers(0, 128, (10, 28, 28), np.uint8)
    y = rng.integers(0, 10, 70_000)
    x = templates[y] + rng.integers(0, 128, (len(y), 28, 28), np.uint8)
    np.savez(scratch / "images.npz", x_train=x[:60_000], y_train=y[:60_000], x_test=x[60_000:], y_test=y[60_000:])

    on_cpu = backend_of_commands() == "cpu"
    reduced("random images" + ", for 1 epoch of 100" * on_cpu)
    options = [f"--config.dataset={scratch / 'images.npz'}", f"--config.epochs={1 if on_cpu else 100}"]
    for _ in range(1 if on_cpu else 2):  # the goals are for a repeated command, whose programs are kept
        whole, training = train(HERE, scratch / "whole", "", *options)
    target("20 MNIST models, from command to page", f"{whole:.1f} s", None if on_cpu else "20 s", whole <= 20)
    target("  Their training", f"{training:.1f} s", None if on_cpu else "5 s", training <= 5)


def backend_of_commands() -> str:
    """Asked in another process, since asking takes hold of the device."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def regression(scratch: Path) -> None:
    """With the default config, on columns of unlike sizes, of which one has no effect."""
    rng = np.random.default_rng(0)
    sizes = {"dose": (50, 10), "age": (40, 5), "weight": (0, 1), "height": (170, 10), "unused": (0, 1)}
    table = pd.DataFrame({name: rng.normal(*size, 5000) for name, size in sizes.items()})
    centred = (table - table.mean()).assign(**{"": 1.0})
    table["label"] = sum(value * centred[a] * centred[b] for (a, b), value in PLANTED.items()) + rng.normal(0, 3, 5000)
    table.to_csv(scratch / "table.csv", index=False)
    options = [f"--config.dataset={scratch / 'table.csv'}", "--config.task=regression"]
    train(HERE, scratch / "regression", "", *options)

    runs = jaxbil.load_runs(scratch / "regression")
    chosen = runs.table[runs.table["chosen"]].iloc[0]
    terms = runs.tables["interactions"].query("regime == @chosen.regime").set_index(["first", "second"])
    error = max(abs(terms["per_unit"][term] / value - 1) for term, value in PLANTED.items())
    target("A planted regression's worst coefficient is off by", f"{error:.1%}", "5% or less", error <= 0.05)
    stray = terms["value"].drop(list(PLANTED)).abs().max() / terms["value"].abs().max()
    target("  Its largest other term, against the largest planted", f"{stray:.1%}", None, True)
    target("  Its test R², and a linear model's", f"{chosen['r2']:.3f}, {chosen['r2_linear']:.3f}", None, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["whole", "grid", "demo", "regression"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--quick", action="store_true", help="only the whole command, which needs no data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1, help="of the grid; the time outside training hardly changes")
    options = parser.parse_args()
    only = ["whole"] if options.quick else options.only
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if {"grid", "demo"} & set(only):
            unpacked(SECOND_RELEASE, scratch / "released")
        if "grid" in only:
            grid(scratch, options.rounds, options.epochs)
        if "demo" in only:
            demo(scratch, options.rounds)
        if "regression" in only:
            regression(scratch)
        if "whole" in only:  # last, since it marks all later rows as reduced
            whole_grid(scratch)
    print(hardware())  # last, since asking for the hardware takes hold of the device


if __name__ == "__main__":
    main()
