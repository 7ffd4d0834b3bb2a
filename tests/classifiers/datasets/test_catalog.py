import bz2
import dataclasses

import numpy as np
import pytest
from helpers import shared_data, unavailable, write_images
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

from jaxbil import DataError, load_dataset
from jaxbil.classifiers.datasets import catalog
from jaxbil.classifiers.datasets.catalog import SOURCES, read_libsvm
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.datasets.official import OFFICIAL, why_not_official


def test_the_sample_is_its_own_balanced_data_set():
    data = load_dataset("mnist_sample")
    assert data.fingerprint == SOURCES["mnist_sample"].fingerprint != SOURCES["mnist"].fingerprint
    assert np.bincount(data.train.y).tolist() == [1000] * 10
    assert np.bincount(data.test.y).tolist() == [200] * 10
    assert (data.train.x.min(), data.train.x.max(), data.train.x.dtype) == (0, 1, np.float32)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "mean"), [("mnist", 0.1307), ("fashion_mnist", 0.2860)])
def test_the_official_data_is_recognised(name, mean, monkeypatch):
    monkeypatch.setattr(catalog, "download", lambda files, *_: files and unavailable(f"{name} is not in place"))
    data = load_dataset(name)
    assert data.fingerprint == SOURCES[name].fingerprint
    assert (len(data.train.y), len(data.test.y)) == (60_000, 10_000)
    assert data.train.x.mean(dtype=np.float64) == pytest.approx(mean, abs=1e-4)


def with_splits(data, change):
    """`change` maps a split's images and labels to new ones."""

    def changed(split):
        images, labels = change(split.x.reshape(-1, *data.image_shape), split.y)
        return Split(images.reshape(len(images), -1), labels)

    return dataclasses.replace(data, train=changed(data.train), test=changed(data.test))


def like_usps():
    """Images of four flat quarters, with its counts and its ink."""
    usps = OFFICIAL["usps"]
    images = np.kron(np.reshape(list(usps.ink.values()), (10, 2, 2)), np.ones((8, 8))).reshape(10, 256) / 100
    labels = [np.arange(10).repeat(counts) for counts in (usps.train_counts, usps.test_counts)]
    return Dataset("copy", *(Split(images[y], y) for y in labels), usps.classes, (16, 16))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, y: (x[1:], y[1:]), "7,290 training and 2,006 test images, not 7,291 and 2,007"),
        (lambda x, y: (x, (y + 1) % 10), "other numbers of training images"),
        (lambda x, y: (x, np.random.default_rng(0).permutation(y)), "look different"),
        (lambda x, y: (x.mT, y), "look different"),
        (lambda x, y: (2 * x - 1, y), "look different"),
        (lambda x, y: (np.random.default_rng(0).random(x.shape) / 2, y), "look different"),
    ],
    ids=["fewer", "renumbered", "mislabelled", "transposed", "rescaled", "noise"],
)
def test_other_data_does_not_pass_as_usps(change, reason):
    data = like_usps()
    assert why_not_official("usps", data) is None
    other = with_splits(data, change)
    assert reason in why_not_official("usps", other)
    assert why_not_official("usps", dataclasses.replace(data, test=other.test))


@pytest.mark.real_data
def test_honest_copies_of_usps_are_recognised():
    usps = load_dataset(shared_data("usps/usps.npz"))
    rounded = with_splits(usps, lambda x, y: (np.round(255 * x[::-1]) / 255, y[::-1]))
    # This gives the pixels the deviation of LIBSVM's copy, 0.299.
    smoothed = with_splits(usps, lambda x, y: (ndimage.gaussian_filter(x, (0, 0.75, 0.75), mode="constant"), y))
    assert [why_not_official("usps", copy) for copy in (usps, rounded, smoothed)] == [None] * 3
    assert not load_dataset("usps").notes
    assert "look different" in why_not_official("usps", with_splits(usps, lambda x, y: (x.mT, y)))


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["emnist_digits", "emnist_letters"])
def test_real_emnist_lacks_nothing_but_its_counts(name, monkeypatch):
    shared_data("emnist-subset")
    data = load_dataset(name)
    counts = {"train_counts": np.bincount(data.train.y), "test_counts": np.bincount(data.test.y)}
    monkeypatch.setitem(OFFICIAL, name, dataclasses.replace(OFFICIAL[name], **counts))
    assert why_not_official(name, data) is None
    assert "look different" in why_not_official(name, with_splits(data, lambda x, y: (x.mT, y)))


def test_other_files_in_the_place_of_usps_are_not_passed_off(tmp_path):
    (folder := tmp_path / "data-dir" / "usps").mkdir(parents=True)
    x = np.random.default_rng(0).random((20, 16, 16))
    y = np.arange(20) % 10
    np.savez(folder / "usps.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    assert "not the official USPS: it has 20 training" in load_dataset("usps").notes[0]


def test_other_files_in_mnists_place_are_not_passed_off(tmp_path, caplog):
    write_images(tmp_path / "data-dir" / "mnist")
    assert len(load_dataset("mnist").train.y) == 96
    assert "differ from the official mnist" in caplog.text


def test_emnist_is_turned_upright_and_a_subset_says_so(tmp_path):
    folder = tmp_path / "data-dir" / "emnist"
    with pytest.raises(
        DataError, match="(?s)https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip.*emnist-letters-test-labels"
    ):
        load_dataset("emnist_letters")
    images, *_ = write_images(folder, labels=(1, 2, 26))
    for path in list(folder.iterdir()):
        path.rename(folder / f"emnist-letters-{path.name.replace('t10k', 'test')}")
    data = load_dataset("emnist_letters")
    assert [data.classes[label] for label in data.train.y[:3]] == ["A", "B", "Z"]
    assert_allclose(data.train.x[0] * 255, images[0].T.ravel(), rtol=1e-6)
    assert "subset" in data.notes[0]


def test_usps_from_libsvm_files(tmp_path):
    (folder := tmp_path / "data-dir" / "usps").mkdir(parents=True)
    for name in ("usps.bz2", "usps.t.bz2"):
        (folder / name).write_bytes(bz2.compress(b"10 1:-1 256:1.0\n1 2:0.5\n"))
    data = load_dataset("usps")
    assert (data.train.y.tolist(), data.train.x[0, [0, 1, 255]].tolist()) == ([9, 0], [0, 0.5, 1])


@given(content=st.text("0123456789:.-e \n#naif", max_size=30), cut=st.integers(0, 60))
def test_libsvm_gives_finite_rows_or_a_clear_error(tmp_path_factory, content, cut):
    path = tmp_path_factory.mktemp("libsvm") / "file"
    path.write_bytes(content.encode() if cut % 2 else bz2.compress(content.encode())[: cut + 20])
    try:
        assert all(np.isfinite(array).all() for array in read_libsvm(path, 4))
    except DataError as error:
        assert str(path) in str(error)
