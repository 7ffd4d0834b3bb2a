"""Earlier releases, as baselines."""

import shutil
import subprocess
import sys
from pathlib import Path

FIRST_RELEASE = "c16c109"
SECOND_RELEASE = "478d9a1"


def unpacked(commit: str, folder: Path) -> Path:
    """That release's source."""
    archive = folder.with_suffix(".zip")
    command = ["git", "archive", "--output", str(archive), commit, "jaxbil"]
    if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        sys.exit(f"The baseline is commit {commit}. Run this in a clone that has the whole history.")
    shutil.unpack_archive(archive, folder)
    return folder
