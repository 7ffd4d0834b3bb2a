"""Checksummed, atomic downloads."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pooch

from jaxbil.errors import DataError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 15


def data_folder(name: str) -> Path:
    """Where the named data set lives."""
    return Path(os.environ.get("JAXBIL_DATA_DIR") or pooch.os_cache("jaxbil")).expanduser() / name


def download(md5s: Mapping[str, str], mirrors: Sequence[str], folder: Path) -> None:
    """Fetch each named file from the first mirror that has it intact. A file appears whole or not at all."""
    for name, md5 in md5s.items():
        failures = []
        for mirror in mirrors:
            _log.info("Downloading %s%s", mirror, name)
            failure = _fetch(mirror + name, md5, folder / name)
            if failure is None:
                break
            failures.append(f"  {mirror}{name}: {failure}")
        else:
            missing = [f"  {other}" for other in md5s if not (folder / other).exists()]
            raise DataError(
                "\n".join(
                    [
                        f"Could not download {name}:",
                        *failures,
                        f"Put these files, packed or unpacked, in {folder}:",
                        *missing,
                        f"or set JAXBIL_DATA_DIR to a folder that has them in {folder.name}/.",
                    ]
                )
            )


def _fetch(url: str, md5: str, path: Path) -> str | None:
    """Returns what went wrong, if anything."""
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        pooch.retrieve(url, f"md5:{md5}", fname=path.name, path=path.parent, downloader=downloader)
    except ValueError:
        return "the answer has the wrong checksum (a proxy's or a login page, or a cut transfer)"
    except OSError as error:  # includes every error of requests
        if (response := getattr(error, "response", None)) is not None:
            return f"the server answered {response.status_code}"
        if hasattr(error, "request"):
            return f"no connection, or it broke ({type(error).__name__})"
        return f"cannot write to {path.parent}"
    return None
