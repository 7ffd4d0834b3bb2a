"""Run every benchmark on the device that is present, and print the table of docs/performance.md."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import TABLE, hardware

NAMES = (
    "sweep",
    "eigen",
    "transformer",
    "ordinary_models",
    "language",
    "dense_vs_cp",
    "boolean",
    "growth",
    "reuse",
    "explorer",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    names, failed = parser.parse_args().only, []
    with tempfile.NamedTemporaryFile("r") as rows:
        for name in names:
            print(f"\n=== {name}.py", flush=True)
            script = Path(__file__).with_name(f"{name}.py")
            if subprocess.run([sys.executable, script], env={**os.environ, TABLE: rows.name}).returncode:
                failed.append(script.name)
        # Only now, since asking for the hardware takes hold of the device.
        print(f"\n{hardware()}\n\n| Script | Measure | Measured | Target |\n|---|---|---|---|\n{rows.read()}")
    if failed:
        sys.exit(f"These failed, and their rows are missing: {', '.join(failed)}")


if __name__ == "__main__":
    main()
