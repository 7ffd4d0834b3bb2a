"""The data sets that have names: where each comes from, and how its files are read."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxbil.classifiers.datasets import arrays, idx
from jaxbil.classifiers.datasets.assemble import Examples, RawSplit, assemble
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.idx import IDX_FILES
from jaxbil.classifiers.datasets.official import OFFICIAL, why_not_official
from jaxbil.errors import DataError
from jaxbil.storage import decoding
from jaxbil.storage.download import data_folder, download

_DIGITS = tuple("0123456789")


@dataclasses.dataclass(frozen=True)
class IdxSource:
    """Where a data set of four IDX files comes from. `installed` is a folder that may hold it without a download."""

    classes: tuple[str, ...]
    fingerprint: str
    mirrors: tuple[str, ...] = ()
    md5s: tuple[str, ...] = ()
    installed: Path | None = None


SOURCES: Mapping[str, IdxSource] = {
    "mnist": IdxSource(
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
    "fashion_mnist": IdxSource(
        classes=("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"),
        fingerprint="4b01d8a395976c8b95731d0d6b84d9a8b57a60962b24093204b0b58277c54454",
        mirrors=(
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        ),
        md5s=(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        installed=Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist
    ),
    "mnist_sample": IdxSource(
        classes=_DIGITS,
        fingerprint="8cb292b81fcec724bfd0346530134d4cc3bd0c548d6a480b555a856f0019a505",
        installed=Path(__file__).parent / "mnist_sample",
    ),
}

_EMNIST_FIRST_LABELS = {"emnist_digits": 0, "emnist_letters": 1}
_EMNIST_URL = "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip"
_USPS_MIRRORS = ("https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/",)
_USPS_MD5S = {"usps.bz2": "ec16c51db3855ca6c91edd34d0e9b197", "usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118"}
_MOST_LINES = 100_000  # of a LIBSVM file: ten times USPS
NAMES = (*SOURCES, *_EMNIST_FIRST_LABELS, "usps")


def load(name: str) -> Dataset:
    if name not in SOURCES:
        return _noted_if_unofficial(assemble(name, _usps() if name == "usps" else _emnist(name)))
    folder = _locate(name, SOURCES[name])
    data = assemble(name, dataclasses.replace(idx.read(folder), classes=SOURCES[name].classes))
    if data.fingerprint == SOURCES[name].fingerprint:
        return data
    return dataclasses.replace(
        data, notes=(f"The files in {folder} differ from the official {name}, and were used as they are.",)
    )


def describe(data: Dataset) -> dict[str, Any]:
    """What a run records of its data."""
    record = {
        "name": data.name,
        "fingerprint": data.fingerprint,
        "recognised_as": next((n for n, source in SOURCES.items() if source.fingerprint == data.fingerprint), None),
        "train_examples": len(data.train.y),
        "test_examples": len(data.test.y),
        "classes": list(data.classes),
        "image_shape": list(data.image_shape),
        "notes": list(data.notes),
    }
    if data.task == "regression":
        record["task"] = data.task
    if data.features and data.standardisation:
        mean, deviation = data.standardisation
        record.update(features=list(data.features), mean=mean.tolist(), deviation=deviation.tolist())
    return record


def _noted_if_unofficial(data: Dataset) -> Dataset:
    if (reason := why_not_official(data.name, data)) is None:
        return data
    note = f"This is a subset or other data, not the official {OFFICIAL[data.name].title}: {reason}."
    return dataclasses.replace(data, notes=(note, *data.notes))


def _locate(name: str, source: IdxSource) -> Path:
    folder = data_folder(name)
    found = idx.find(folder)
    if source.installed and (not source.mirrors or (not any(found) and all(idx.find(source.installed)))):
        return source.installed
    missing = {file: md5 for file, md5, path in zip(IDX_FILES, source.md5s, found, strict=True) if path is None}
    download(missing, source.mirrors, folder)
    return folder


def _emnist(name: str) -> Examples:
    first = _EMNIST_FIRST_LABELS[name]
    prefix = name.replace("_", "-") + "-"
    folders = [data_folder(folder) for folder in ("emnist", name, "emnist/gzip", "emnist-subset")]
    folder = next((folder for folder in folders if all(idx.find(folder, prefix))), None)
    if folder is None:
        files = "".join(f"\n  {prefix}{file.replace('t10k', 'test')}" for file in IDX_FILES)
        raise DataError(f"Download {_EMNIST_URL} (562 MB), and put these of its files in {folders[0]}:{files}")
    splits = [split._replace(y=split.y.astype(int) - first) for split in idx.read(folder, prefix).splits]
    return Examples(splits, classes=OFFICIAL[name].classes)


def _usps() -> Examples:
    folder = data_folder("usps")
    if (folder / "usps.npz").is_file():
        return dataclasses.replace(arrays.read_npz(folder / "usps.npz"), classes=_DIGITS)
    unpacked = {file: folder / file.removesuffix(".bz2") for file in _USPS_MD5S}
    paths = [path if path.is_file() else folder / file for file, path in unpacked.items()]
    download({path.name: _USPS_MD5S[path.name] for path in paths if not path.is_file()}, _USPS_MIRRORS, folder)
    splits = []
    for path in paths:
        x, y = read_libsvm(path, 16 * 16)  # pixels from -1 to 1, and labels from 1
        splits.append(RawSplit(((x + 1) / 2).clip(0, 1).reshape(-1, 16, 16), y - 1, str(path)))
    return Examples(splits, classes=_DIGITS)


def read_libsvm(path: Path, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `width` values, zero where absent, and their labels."""
    rows, labels = [], []
    for number, line in decoding.numbered(path, 100 * width):
        if number > _MOST_LINES:
            raise DataError(f"{path} has more than {_MOST_LINES:,} lines, which is the limit. Replace the file.")
        if not (words := line.partition("#")[0].split()):
            continue
        try:
            labels.append(_finite(words[0]))
            rows.append(np.zeros(width))
            for index, _, value in (word.partition(":") for word in words[1:]):
                if not 1 <= int(index) <= width:
                    raise ValueError(f"index {index} is outside 1 to {width}")
                rows[-1][int(index) - 1] = _finite(value)
        except ValueError as error:
            raise DataError(
                f"{path}, line {number}, is not `label index:value ...` ({error}). Replace the file."
            ) from error
    if not rows:
        raise DataError(f"{path} holds no examples. Replace it with a good copy.")
    return np.stack(rows), np.array(labels)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not finite")
    return value
