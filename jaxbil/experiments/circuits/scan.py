"""The two long stages, which resume: decomposing every feature, and the pass over the text."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from jaxbil.analysis.circuits.correlation import Tally
from jaxbil.analysis.circuits.site import Site
from jaxbil.errors import StorageError
from jaxbil.resources import release_free_memory, require_memory
from jaxbil.store import NewerFormatError
from jaxbil.sweep.checkpoint import load_progress, save_progress
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum

_log = logging.getLogger(__name__)

_BLOCK = 768
_SAVE_SECONDS = 20.0
_PARTS = ("values", "vectors", "converged")


def check_size(features: int, rank: int, width: int) -> None:
    require_memory(
        8 * features * rank * width, f"Keeping {rank} eigenvectors of {features} features", "Lower the ranks."
    )


def saved_spectrum(site: Site, rank: int, work: Path, progress: bool) -> Spectrum:
    form, whole = site.form, {}
    with tqdm(desc="Decomposing", total=form.n_outputs, unit="feature", delay=2, disable=not progress) as bar:
        for start in range(0, form.n_outputs, _BLOCK):
            block, folder = slice(start, start + _BLOCK), work / f"spectrum-{start}"
            if (saved := _intact(folder)) is None:
                spectrum = decompose(form.select(block), rank, progress=False)
                saved = 0, {name: np.asarray(getattr(spectrum, name)) for name in _PARTS}
                save_progress(folder, *saved)
            for name, array in saved[1].items():
                if name not in whole:
                    whole[name] = np.empty((form.n_outputs, *array.shape[1:]), array.dtype)
                whole[name][block] = array
            bar.update(len(saved[1]["values"]))
    return Spectrum(**whole, linear=form.linear, constant=form.constant)


def scan(tally: Tally, texts: Iterable[str], total: int, work: Path, progress: bool) -> int:
    """Fill the tally, and return the number of the document at which this call took over."""
    start, arrays = _intact(work / "tally") or (0, {})
    for name, array in arrays.items():
        tally.arrays()[name][...] = array
    if start:
        _log.info("Resuming from document %d.", start)
    next_save = 0.0
    with tqdm(desc="Reading", total=total, initial=start, unit="document", delay=2, disable=not progress) as bar:
        for batch in tally.site.batches(texts, skip=start):
            tally.add(batch)
            bar.update(batch.documents)
            done = batch.first_document + batch.documents
            if done == total or time.monotonic() >= next_save:
                save_progress(work / "tally", done, tally.arrays())
                release_free_memory()
                next_save = time.monotonic() + _SAVE_SECONDS
    return start


def _intact(folder: Path) -> tuple[int, dict[str, np.ndarray]] | None:
    try:
        return load_progress(folder)
    except NewerFormatError:
        raise
    except StorageError:
        return None  # reported as damaged already, and it can be computed again
