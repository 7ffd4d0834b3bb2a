"""The named data sets."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxbil.classifiers.datasets import arrays, idx_idx_folder
from jaxbil.classifiers.datasets.assemble import Examples, Part, assemble
from jaxbil.classifiers.datasets.catalog_libsvm import read_libsvm
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.idx_idx_folder import IDX_FILES
from jaxbil.classifiers.datasets.official import OFFICIAL, why_not_official
from jaxbil.errors import DataError
from jaxbil.storage.download import data_folder, download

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
    "mnist_sample": Source(
        classes=_DIGITS,
        fingerprint="8cb292b81fcec724bfd0346530134d4cc3bd0c548d6a480b555a856f0019a505",
        installed=Path(__file__).parent / "mnist_sample",
    ),
}

_EMNIST_FIRST_LABELS = {"emnist_digits": 0, "emnist_letters": 1}
_EMNIST_URL = "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip"
_USPS_MIRRORS = ("https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/",)
_USPS_MD5S = {"usps.bz2": "ec16c51db3855ca6c91edd34d0e9b197", "usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118"}
NAMES = (*SOURCES, *_EMNIST_FIRST_LABELS, "usps")


def load(name: str) -> Dataset:
    if name not in SOURCES:
        return _noted_if_unofficial(assemble(name, _usps() if name == "usps" else _emnist(name)))
    folder = _locate(name, SOURCES[name])
    data = assemble(name, dataclasses.replace(idx_idx_folder.read(folder), classes=SOURCES[name].classes))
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
    if data.features and data.standardisation:
        mean, deviation = data.standardisation
        record.update(features=list(data.features), mean=mean.tolist(), deviation=deviation.tolist())
    return record


def _noted_if_unofficial(data: Dataset) -> Dataset:
    if (reason := why_not_official(data.name, data)) is None:
        return data
    note = f"This is a subset or other data, not the official {OFFICIAL[data.name].title}: {reason}."
    return dataclasses.replace(data, notes=(note, *data.notes))


def _locate(name: str, source: Source) -> Path:
    folder = data_folder(name)
    found = idx_idx_folder.find(folder)
    if source.installed and (not source.mirrors or (not any(found) and all(idx_idx_folder.find(source.installed)))):
        return source.installed
    missing = {file: md5 for file, md5, path in zip(IDX_FILES, source.md5s, found, strict=True) if path is None}
    download(missing, source.mirrors, folder)
    return folder


def _emnist(name: str) -> Examples:
    first = _EMNIST_FIRST_LABELS[name]
    prefix = name.replace("_", "-") + "-"
    folders = [data_folder(folder) for folder in ("emnist", name, "emnist/gzip", "emnist-subset")]
    folder = next((folder for folder in folders if all(idx_idx_folder.find(folder, prefix))), None)
    if folder is None:
        files = "".join(f"\n  {prefix}{file.replace('t10k', 'test')}" for file in IDX_FILES)
        raise DataError(f"Download {_EMNIST_URL} (562 MB), and put these of its files in {folders[0]}:{files}")
    examples = idx_idx_folder.read(folder, prefix)
    train, test = (part._replace(y=part.y.astype(int) - first) for part in (examples.train, examples.test) if part)
    return Examples(train, test, classes=OFFICIAL[name].classes)


def _usps() -> Examples:
    folder = data_folder("usps")
    if (folder / "usps.npz").is_file():
        return dataclasses.replace(arrays.read_npz(folder / "usps.npz"), classes=_DIGITS)
    unpacked = {file: folder / file.removesuffix(".bz2") for file in _USPS_MD5S}
    paths = [path if path.is_file() else folder / file for file, path in unpacked.items()]
    download({path.name: _USPS_MD5S[path.name] for path in paths if not path.is_file()}, _USPS_MIRRORS, folder)
    parts = []
    for path in paths:
        x, y = read_libsvm(path, 16 * 16)  # pixels from -1 to 1, and labels from 1
        parts.append(Part(((x + 1) / 2).clip(0, 1).reshape(-1, 16, 16), y - 1, str(path)))
    return Examples(parts[0], parts[1], classes=_DIGITS)
