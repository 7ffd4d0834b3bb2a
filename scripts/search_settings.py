"""Search the settings that "Toy Models of Combinatorial Interpretability" leaves out, for any that give its figures.

    python scripts/search_settings.py consecutive --out runs/search

This is a search, and its best row is no reproduction. It uses seeds of its own, so that the row can be tried again on
the variant's seeds. The first row has the variant's own settings. Repeating the command resumes it.
"""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import jaxbil
from jaxbil import boolean, sweep

SEEDS = (500, 501, 502)
LEAST_LIVE_WEIGHT = 1e-3


@dataclasses.dataclass(frozen=True)
class Search:
    """`measures` are pandas expressions over the columns of runs.csv. Every run has the settings in `fixed`."""

    grids: Sequence[Mapping[str, Sequence[Any]]]
    measures: Mapping[str, str]
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)


SEARCHES = {
    "consecutive": Search(
        [
            {"learning_rate": (0.01, 0.001, 0.1), "initial_scale": (1.0, 0.1), "weight_decay": (0.0, 1e-5, 1e-4)},
            {
                "learning_rate": (0.01, 0.003),
                "initial_scale": (0.1, 10.0),
                "weight_decay": (0.0, 1e-4, 1e-3),
                "batch_size": (64, 8),
            },
        ],
        {
            "rows a code": "code_size",
            "of live neurons": "live_code_size",
            "overlap": "code_overlap",
            "negative biases, %": "100 * coding_negative_bias",
            "decoder exact, %": "100 * decoder_exact",
        },
    ),
    "width": Search(
        [{"learning_rate": (0.001, 0.01), "initial_scale": (1.0, 0.1), "weight_decay": (0.0, 1e-4)}],
        {
            "4P ÷ chance": "positive_4P / positive_4P_by_chance",
            "3N1P ÷ chance": "negative_1P3N / negative_1P3N_by_chance",
            "2P2N ÷ chance": "negative_2P2N / negative_2P2N_by_chance",
        },
        {"hidden": (32, 128, 512)},
    ),
    "balance": Search(
        [{"learning_rate": (0.001, 0.01), "initial_scale": (1.0, 0.1, 0.01), "weight_decay": (0.0, 1e-4)}],
        {"negative rows, %": "100 - 100 * positive_rows"},
        {"positives": (0.5, 0.9)},
    ),
}


def live_code_size(runs: jaxbil.Runs, seed: int) -> float:
    """Weight decay leaves dead neurons, whose tiny weights still have signs, and so count as codes."""
    weights = runs.model(seed=seed).weights()
    is_live = abs(weights["w1"]).max(1) > LEAST_LIVE_WEIGHT
    formula = runs.table.set_index("seed").loc[seed, "formula"]
    codes = boolean.clause_codes(weights["w1"], weights["w2"] * is_live, formula)
    return float(boolean.code_statistics(codes)["code_size"])


def results(variant: str, settings: Mapping[str, Any], out: Path) -> pd.DataFrame:
    """The means over seeds at one point of the search, with a row for each value in its `fixed` settings."""
    search = SEARCHES[variant]
    config = jaxbil.load_config(f"boolean.py:{variant}", seeds=SEEDS, **search.fixed, **settings)
    folder = out / variant / "-".join(f"{key}={value}" for key, value in settings.items())
    runs = jaxbil.run_experiment(config, folder, progress=False)
    nets = runs.table
    if variant == "consecutive":
        nets = nets.assign(live_code_size=[live_code_size(runs, seed) for seed in nets["seed"]])
    measures = {"accuracy, %": "100 * accuracy", **search.measures}
    table = pd.DataFrame({name: nets.eval(expression) for name, expression in measures.items()})
    keys = nets.assign(**settings)[[*settings, *search.fixed]]
    return table.groupby([keys[key] for key in keys]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variant", choices=SEARCHES)
    parser.add_argument("--out", type=Path, default=Path("runs/search"))
    arguments = parser.parse_args()
    for grid in SEARCHES[arguments.variant].grids:
        table = pd.concat([results(arguments.variant, settings, arguments.out) for settings in sweep.grid(**grid)])
        print(table.round(2).to_string())


if __name__ == "__main__":
    main()
