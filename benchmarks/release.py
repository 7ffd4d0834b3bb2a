"""Earlier releases, as baselines."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

FIRST_RELEASE = "c16c109"
SECOND_RELEASE = "478d9a1"


def timed_command(source: Path, arguments: Sequence[object], **environment: str) -> float:
    """The seconds of a whole `jaxbil` command, from the start of Python, with the package in the folder `source`."""
    command = [sys.executable, "-m", "jaxbil", *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=source, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def unpacked(commit: str, folder: Path) -> Path:
    """That release's source."""
    archive = folder.with_suffix(".zip")
    command = ["git", "archive", "--output", str(archive), commit, "jaxbil"]
    if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        sys.exit(f"The baseline is commit {commit}. Run this in a clone that has the whole history.")
    shutil.unpack_archive(archive, folder)
    return folder
