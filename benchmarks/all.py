"""Run the benchmarks on the device that is present, and write the hardware and the table of results to a file."""

import argparse
import contextlib
import datetime
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import results

HERE = Path(__file__).parent
NAMES = (
    "grid",
    "sweep",
    "precision",
    "eigen",
    "chains",
    "transformer",
    "ordinary_models",
    "attribution",
    "language",
    "text",
    "dense_vs_cp",
    "boolean",
    "growth",
    "reuse",
    "explorer",
    "circuits",
)
# The scripts of a quick run in their order, and the seconds that each adds to the deadline. A script so inherits the
# time that those before it have left, and none can use up that of a later one. The headline figures come first: the
# grid from command to page, and the top 2 of 8,192 features, with which eigen.py starts.
QUICK_SECONDS = {
    "grid": 90,
    "eigen": 110,
    "attribution": 35,
    "sweep": 60,
    "boolean": 35,
    "transformer": 35,
    "language": 45,
    "ordinary_models": 45,
}
HARDWARE_SECONDS = 15


def run(arguments: Sequence[str | Path], environment: Mapping[str, str], deadline: float | None) -> str | None:
    """Runs a script, and says what went wrong, if anything did."""
    process = psutil.Popen([sys.executable, *arguments], env=environment)
    limit = None if deadline is None else max(0, deadline - time.monotonic())
    try:
        status = process.wait(limit)
    except psutil.TimeoutExpired:
        for member in (process, *process.children(recursive=True)):  # a child too may hold the device
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        return f"was stopped after {limit:.0f} s"
    return f"failed with status {int(status)}" if status else None


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES)
    parser.add_argument("--quick", action="store_true", help="headline figures first: under 8 minutes, no network")
    default = Path("runs", f"benchmarks-{datetime.datetime.now():%Y%m%d-%H%M%S}.md")
    parser.add_argument("--out", type=Path, default=default, help="a new file; by default runs/benchmarks-TIME.md")
    options = parser.parse_args(arguments)
    known = list(QUICK_SECONDS if options.quick else NAMES)
    options.only = options.only or known
    if slow := [name for name in options.only if name not in known]:
        parser.error(f"{slow[0]} has no quick form. Leave out --quick, or choose from: {', '.join(known)}.")
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"Cannot make {options.out}: {error}. Give --out the name of a new file.")
    return options


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    started = time.monotonic()
    # Even the hardware is asked for by a script, since asking takes hold of the device.
    jobs = [("measure", HARDWARE_SECONDS), *((name, QUICK_SECONDS.get(name, 0)) for name in options.only)]
    flags = ["--quick"] if options.quick else []
    deadline = started
    failed = []
    with tempfile.TemporaryDirectory() as scratch:  # a script that is stopped cannot clear up its own
        environment = {**os.environ, results.VARIABLE: str(options.out.resolve()), "TMPDIR": scratch}
        environment["PYTHONUNBUFFERED"] = "1"  # so that a log shows each figure as it ends
        if options.quick:
            environment["HF_HUB_OFFLINE"] = "1"
        for name, seconds in jobs:
            print(f"\n=== {name}.py, after {time.monotonic() - started:.0f} s", flush=True)
            deadline += seconds
            problem = run([HERE / f"{name}.py", *flags], environment, deadline if options.quick else None)
            if name == "measure":
                results.append(options.out, results.HEADER)
            if problem:
                results.append(options.out, results.row(f"{name}.py", f"**The script {problem}.** Rows are missing"))
                failed.append(f"{name}.py {problem}")
    results.append(options.out, f"\nThe run took {time.monotonic() - started:.0f} s.")
    print(f"\n{options.out.read_text()}\nThis is in {options.out}.")
    if failed:
        sys.exit(f"Rows are missing: {'; '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
