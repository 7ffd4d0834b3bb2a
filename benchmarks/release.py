"""The first release, as a baseline."""

import shutil
import subprocess
import sys
from pathlib import Path

FIRST_RELEASE = "c16c109"


def first_release(folder: Path) -> Path:
    """Unpacks its source."""
    archive = folder.with_suffix(".zip")
    command = ["git", "archive", "--output", str(archive), FIRST_RELEASE, "jaxbil"]
    if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        sys.exit(f"The baseline is commit {FIRST_RELEASE}. Run this in a clone that has the whole history.")
    shutil.unpack_archive(archive, folder)
    return folder
