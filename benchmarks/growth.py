"""Time and memory at ten times the usual members and data. eigen.py and language.py cover outputs and tokens."""

import tempfile
from pathlib import Path

from measure import hardware, peak_bytes, target

import jaxbil

USUAL = {"seeds": range(8), "examples": 20_000}
LARGER = {"members": {"seeds": range(80)}, "data": {"examples": 200_000}}
RUN = (
    "import jaxbil, sys;"
    "config = jaxbil.load_config('boolean:balance', positives=0.5, epochs=20, patience=None, **{});"
    "jaxbil.run_experiment(config, sys.argv[1], progress=False)"
)


def cost(settings: dict, out: Path) -> tuple[float, int]:
    peak, _ = peak_bytes(["-c", RUN.format(settings), str(out)])
    return jaxbil.load_runs(out).results["train_seconds"], peak


def main() -> None:
    print(f"{hardware()}; Boolean nets, from {len(USUAL['seeds'])} members and {USUAL['examples']:,} examples\n")
    with tempfile.TemporaryDirectory() as scratch:
        usual = cost(USUAL, Path(scratch, "usual"))
        for name, change in LARGER.items():
            for what, small, large in zip(
                ("Training time", "Peak memory"), usual, cost({**USUAL, **change}, Path(scratch, name)), strict=True
            ):
                target(f"{what} at ten times the {name}", f"{large / small:.1f}x", "under 12x", large < 12 * small)


if __name__ == "__main__":
    main()
