"""The Markdown file of results. all.py starts it, and the scripts add each row as they measure it."""

import os
from pathlib import Path

VARIABLE = "JAXBIL_BENCHMARK_TABLE"  # names the file. Without it, a script only prints
HEADER = "\n| Script | Measure | Measured | Target | Reduced |\n|---|---|---|---|---|"


def row(script: str, label: str, measured: str = "", verdict: str = "", reduced: str = "") -> str:
    return f"| `{script}` | {label} | {measured} | {verdict} | {reduced} |"


def append(path: Path, line: str) -> None:
    with path.open("a") as file:
        print(line, file=file)


def report(line: str) -> None:
    if VARIABLE in os.environ:
        append(Path(os.environ[VARIABLE]), line)
