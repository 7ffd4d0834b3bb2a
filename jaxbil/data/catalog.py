"""The named data sets, and `load_dataset`."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pooch

from jaxbil.data.dataset import Dataset, Split
from jaxbil.data.download import download
from jaxbil.data.idx import read_idx
from jaxbil.errors import DataError, suggest

_log = logging.getLogger(__name__)

IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_DIGITS = tuple("0123456789")


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a data set comes from. `installed` is a folder that may hold it without a download."""

    classes: tuple[str, ...]
    fingerprint: str
    mirrors: tuple[str, ...] = ()
    md5s: tuple[str, ...] = ()
    installed: Path | None = None


SOURCES: Mapping[str, Source] = {
    "mnist": Source(
        classes=_DIGITS,
        fingerprint="8e26895e4a845174f42ffa7d378bad590adc41b6b4a51c4f8513ffcb25e0ace5",
        mirrors=(
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        md5s=(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": Source(
        classes=(
            "T-shirt",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Boot",
        ),
        fingerprint="4b01d8a395976c8b95731d0d6b84d9a8b57a60962b24093204b0b58277c54454",
        mirrors=("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
        md5s=(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        installed=Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist
    ),
    "mnist_sample": Source(
        classes=_DIGITS,
        fingerprint="8cb292b81fcec724bfd0346530134d4cc3bd0c548d6a480b555a856f0019a505",
        installed=Path(__file__).parent / "mnist_sample",
    ),
}


def load_dataset(name: str | os.PathLike[str]) -> Dataset:
    """Load "mnist", "fashion_mnist", "mnist_sample", or a folder of four IDX files named as MNIST's are.

    Named data sets live in `$JAXBIL_DATA_DIR/<name>/`, and are downloaded there when missing.

    >>> load_dataset("mnist_sample").train.x.shape
    (10000, 784)
    """
    if isinstance(name, str) and name in SOURCES:
        folder = _locate(name, SOURCES[name])
        data = _read_folder(name, folder, SOURCES[name].classes)
        if data.fingerprint != SOURCES[name].fingerprint:
            _log.warning("The files in %s differ from the official %s; using them as they are.", folder, name)
        return data
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise DataError(
            f"{str(name)!r} is neither a named data set nor a folder of IDX files. {suggest(name, SOURCES)}"
        )
    if missing := _missing(folder):
        raise DataError(f"{folder} lacks {', '.join(missing)}. Put them there, gzipped or unpacked.")
    return _read_folder(str(name), folder, None)


def describe(data: Dataset) -> dict[str, Any]:
    """What a run records of its data."""
    return {
        "name": data.name,
        "fingerprint": data.fingerprint,
        "recognised_as": next((n for n, source in SOURCES.items() if source.fingerprint == data.fingerprint), None),
        "train_examples": len(data.train.y),
        "test_examples": len(data.test.y),
        "classes": list(data.classes),
        "image_shape": list(data.image_shape),
    }


def is_dataset(name: str) -> bool:
    """Whether `name` is a data set's, or that of a folder with some IDX file in it."""
    return name in SOURCES or len(_missing(Path(name).expanduser())) < len(IDX_FILES)


def _locate(name: str, source: Source) -> Path:
    folder = Path(os.environ.get("JAXBIL_DATA_DIR") or pooch.os_cache("jaxbil")).expanduser() / name
    missing = _missing(folder)
    untouched = len(missing) == len(IDX_FILES)
    if source.installed and (not source.mirrors or (untouched and not _missing(source.installed))):
        return source.installed
    md5s = dict(zip(IDX_FILES, source.md5s, strict=True))
    download({file: md5s[file] for file in missing}, source.mirrors, folder)
    return folder


def _spellings(folder: Path, file: str) -> list[Path]:
    """The files in `folder` that are `file`, also as archive tools rename it."""
    unpacked = file.removesuffix(".gz")
    names = (file, unpacked, unpacked.replace("-idx", ".idx"), file.replace("-idx", ".idx"))
    return [folder / name for name in names if (folder / name).is_file()]


def _missing(folder: Path) -> list[str]:
    return [file for file in IDX_FILES if not _spellings(folder, file)]


def _read_folder(name: str, folder: Path, classes: tuple[str, ...] | None) -> Dataset:
    paths = [(_spellings(folder, file) or [folder / file])[0] for file in IDX_FILES]
    images = [read_idx(path, axes=3) for path in paths[::2]]
    labels = [read_idx(path, axes=1) for path in paths[1::2]]
    if images[0].shape[1:] != images[1].shape[1:]:
        raise DataError(
            f"{paths[0]} has images of {images[0].shape[1:]} pixels but {paths[2]} of {images[1].shape[1:]}. "
            "Use files of one data set."
        )
    # The user's own labels need not start at 0 or be consecutive.
    known = np.unique(labels[0]) if classes is None else np.arange(len(classes))
    splits = []
    for x, y, x_path, y_path in zip(images, labels, paths[::2], paths[1::2], strict=True):
        if len(x) != len(y):
            raise DataError(
                f"{x_path} has {len(x):,} images but {y_path} has {len(y):,} labels. Use files of one data set."
            )
        if (unknown := np.setdiff1d(y, known)).size:
            raise DataError(
                f"{y_path} has the label {unknown[0]}, which is not among the classes {known.tolist()}. "
                "Use files of one data set."
            )
        pixels = np.divide(x.reshape(len(x), -1), 255, dtype=np.float32)
        splits.append(Split(pixels, np.searchsorted(known, y).astype(np.int32)))
    return Dataset(name, splits[0], splits[1], classes or tuple(map(str, known)), images[0].shape[1:])
