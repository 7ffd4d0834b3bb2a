"""`jaxbil circuits` against commit 478d9a1, from the start of Python to the page, and what its pairs explain."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import hardware, target
from release import SECOND_RELEASE, timed_command, unpacked

from jaxbil.storage.download import data_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
STORIES = data_folder("tinystories").resolve() / "valid.jsonl.gz"
BILINEAR = data_folder("stories-lm").resolve()
LAYERS = {SMOLLM2: 13, "openai-community/gpt2": 6, "EleutherAI/pythia-70m": 3}
NEURON = 658  # of SmolLM2's layer 13, which leads the attribution of "not bad"
CONTRASTS = (
    *(" bad - good", " sad - happy", " she - he", " her - his", " were - was"),
    *(" small - big", " but - and", " a - the", " girl - boy", " no - yes"),
)
VIEWS = {"": "best view", "weights_": "weights alone", "whitened_": "whitened", "random_": "random pairs"}


def circuits(source: Path, out: Path, *options: object) -> tuple[float, pd.DataFrame]:
    """The seconds and the features of a whole command, which starts with no run and nothing compiled."""
    shutil.rmtree(out, ignore_errors=True)
    arguments = ["circuits", *options, "--text", STORIES, "--out", out]
    return timed_command(source, arguments, JAX_ENABLE_COMPILATION_CACHE="false"), pd.read_csv(out / "features.csv")


def race(scratch: Path, rounds: int, *options: object) -> tuple[float, list[pd.DataFrame]]:
    """The ratio of the median times, and the features of the release and of this version."""
    sources = [scratch / "released", Path(__file__).parents[1]]
    times = []
    for _ in range(rounds):
        seconds, features = zip(*(circuits(source, scratch / "run", *options) for source in sources), strict=True)
        times.append(seconds)
        print(f"Commit {SECOND_RELEASE}: {seconds[0]:.0f} s. This version: {seconds[1]:.0f} s", flush=True)
    before, now = np.median(times, 0)
    return now / before, list(features)


def token(scratch: Path, rounds: int) -> None:
    ratio, _ = race(scratch, rounds, SMOLLM2, "--layer", 15, "--tokens", " not")
    target(f"Explaining “ not” in SmolLM2, against {SECOND_RELEASE}", f"{ratio:.2f}x", "0.33x or less", ratio <= 1 / 3)


def bilinear(scratch: Path, rounds: int) -> None:
    saes = [part for side in ("in", "out") for part in (f"--sae-{side}", BILINEAR / "scope" / f"2-mlp-{side}-x8-k16")]
    ratio, (before, now) = race(scratch, rounds, BILINEAR / "model", "--layer", 2, *saes)
    target(f"The features of stories-lm, against {SECOND_RELEASE}", f"{ratio:.2f}x", "1x or less", ratio <= 1)
    from_weights = before.filter(regex="^(lambda|r_rank|strength|.*_score|held_out_r_weights)")
    for column in ("r_rank_2", "held_out_r_weights_2"):
        print(f"Mean {column}: {before[column].mean():.4f} then, and {now[column].mean():.4f} now")
    change = (now[from_weights.columns].mean() - from_weights.mean()).abs().max()
    target("  The largest change in a mean from the weights alone", f"{change:.1e}", "under 1e-3", change < 1e-3)


def shares(scratch: Path) -> None:
    for model, layer in LAYERS.items():
        neurons = ["--neurons", NEURON] if model == SMOLLM2 else []
        options = ["--positions", "all", "--precision", 0.04, "--ranks", 2, 8, "--ablations", 0, "--no-explore"]
        outputs = [model, "--layer", layer, "--tokens", *CONTRASTS, *neurons]
        _, features = circuits(Path(__file__).parents[1], scratch / "run", *outputs, *options)
        print(f"\n{model}, layer {layer}, on {features['count'][0]:,} held-out tokens")
        titles = {
            f"nonlinear_share_{view}{rank}": f"{title}, {rank}" for rank in (2, 8) for view, title in VIEWS.items()
        }
        table = features.set_index("label")[["r_linear", *titles]].rename(columns=titles)
        table.loc["mean of the contrasts"] = table.iloc[: len(CONTRASTS)].mean()
        print(table.round(3).to_string())
        for name, goal in {"mean of the contrasts": 0.18, f"neuron {layer}.{NEURON}": 0.35}.items():
            if name in table.index:
                best, weights = table.loc[name, ["best view, 2", "weights alone, 2"]]
                label = f"{model.partition('/')[2]}, {name} (weights: {weights:.2f})"
                target(label, f"{best:.3f}", f"{goal} or more" if neurons else None, best >= goal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["token", "bilinear", "shares"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=1, help="of the first race; the second has three times as many")
    options = parser.parse_args()
    if not STORIES.exists():
        sys.exit(f"{STORIES} is missing. Set JAXBIL_DATA_DIR to the folder that holds it.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        unpacked(SECOND_RELEASE, scratch / "released")
        if "token" in options.only:
            token(scratch, options.rounds)
        if "bilinear" in options.only:
            bilinear(scratch, 3 * options.rounds)
        if "shares" in options.only:
            shares(scratch)
    print(hardware())  # last, since asking for the hardware takes hold of the device


if __name__ == "__main__":
    main()
