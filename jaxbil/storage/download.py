"""Checksummed, atomic downloads."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pooch

from jaxbil.errors import DataError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 15
_PAUSE_SECONDS = (0, 1, 3)  # before each round of the mirrors
_BUSY = (408, 429, 500, 502, 503, 504)  # the answers of a server that may do better soon


class _Failure(NamedTuple):
    cause: str
    may_pass: bool


def data_folder(name: str) -> Path:
    """Where the named data set lives."""
    return Path(os.environ.get("JAXBIL_DATA_DIR") or pooch.os_cache("jaxbil")).expanduser() / name


def download(md5s: Mapping[str, str], mirrors: Sequence[str], folder: Path) -> None:
    """Fetch each named file from the first mirror that has it intact. A file appears whole or not at all."""
    for name, md5 in md5s.items():
        failures = _from_any([mirror + name for mirror in mirrors], md5, folder / name)
        if failures is None:
            continue
        lines = [
            f"Could not download {name}:",
            *(f"  {url}: {failure.cause}" for url, failure in failures.items()),
            f"Put these files, packed or unpacked, in {folder}:",
            *(f"  {other}" for other in md5s if not (folder / other).exists()),
            f"or set JAXBIL_DATA_DIR to a folder that has them in {folder.name}/.",
        ]
        raise DataError("\n".join(lines))


def _from_any(urls: Sequence[str], md5: str, path: Path) -> dict[str, _Failure] | None:
    """Try each address, and again those whose failure may pass. Returns the last failures, unless one succeeded."""
    failures = {}
    for pause in _PAUSE_SECONDS:
        time.sleep(pause)
        for url in urls:
            _log.info("Downloading %s", url)
            failure = _fetch(url, md5, path)
            if failure is None:
                return None
            failures[url] = failure
        urls = [url for url in urls if failures[url].may_pass]
        if not urls:
            break
    return failures


def _fetch(url: str, md5: str, path: Path) -> _Failure | None:
    """Returns what went wrong, if anything."""
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
        pooch.retrieve(url, f"md5:{md5}", fname=path.name, path=path.parent, downloader=downloader)
    except ValueError:
        cause = "the answer has the wrong checksum (a proxy's or a login page, or a cut transfer)"
        return _Failure(cause, may_pass=True)
    except OSError as error:  # includes every error of requests
        if (response := getattr(error, "response", None)) is not None:
            return _Failure(f"the server answered {response.status_code}", may_pass=response.status_code in _BUSY)
        if hasattr(error, "request"):
            return _Failure(f"no connection, or it broke ({type(error).__name__})", may_pass=True)
        return _Failure(f"cannot write to {path.parent}", may_pass=False)
    return None
