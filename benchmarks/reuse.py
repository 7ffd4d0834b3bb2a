"""What a second command costs: one more seed, other questions about a circuit, and the help."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import hardware, seconds, target

import jaxbil
from jaxbil.storage.download import data_folder


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "jaxbil", *map(str, arguments)], check=True, capture_output=True)


def added_seed(out: Path, dataset: str, epochs: int) -> None:
    """The vision study's four regimes with five seeds, and then with six."""

    def train(seeds: int) -> float:
        config = [f"--config.dataset={dataset}", f"--config.epochs={epochs}", f"--config.seeds={list(range(seeds))}"]
        return seconds(lambda: command("train", "--config", "vision.py", *config, "--out", out))

    first_command = train(5)
    first_training = jaxbil.load_runs(out).results["train_seconds"]
    second_command = train(6)
    second_training = jaxbil.load_runs(out).results["train_seconds"] - first_training
    print(f"Training for {epochs} epochs: {first_training:.1f} s for five seeds, {second_training:.1f} s for a sixth")
    print(f"The whole commands: {first_command:.0f} s and {second_command:.0f} s")
    share = second_training / first_training
    target("Training a sixth seed, against the first five", f"{share:.2f}x", "about 0.2x", share < 0.25)


def other_features(out: Path) -> None:
    model = data_folder("stories-lm")
    if not model.exists():
        print(f"Circuits are left out, since {model} is missing.")
        return
    saes = [part for side in ("in", "out") for part in (f"--sae-{side}", model / "scope" / f"2-mlp-{side}-x8-k16")]
    text = data_folder("tinystories") / "train.jsonl.gz"
    circuits = ["circuits", model / "model", "--layer", 2, *saes, "--text", text, "--documents", 4000, "--out", out]
    first = seconds(lambda: command(*circuits))
    second = seconds(lambda: command(*circuits, "--features", 500, 951))
    print(f"jaxbil circuits: {first:.0f} s, then {second:.0f} s with other features")
    target("Other features of a circuit run, against the first", f"{second / first:.2f}x", None, True)


def start() -> None:
    def cpu_seconds() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command("--help")
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    took = statistics.median(cpu_seconds() for _ in range(5))
    target("CPU time of `jaxbil --help`", f"{took:.2f} s", "under 0.5 s", took < 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    start()
    with tempfile.TemporaryDirectory() as scratch:
        added_seed(Path(scratch, "vision"), options.dataset, options.epochs)
        other_features(Path(scratch, "circuits"))
    print(hardware())  # last, since asking for the hardware takes hold of the device


if __name__ == "__main__":
    main()
