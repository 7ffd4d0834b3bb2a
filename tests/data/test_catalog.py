import gzip

import numpy as np
import pytest
from helpers import idx_bytes, unavailable, write_images
from hypothesis import given
from hypothesis import strategies as st

from jaxbil import DataError, load_dataset
from jaxbil.data import catalog
from jaxbil.data.catalog import IDX_FILES, SOURCES
from jaxbil.data.formats.idx import read_idx

IMAGES = idx_bytes(np.zeros((96, 4, 5)))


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


def test_a_folder_with_its_own_labels(tmp_path):
    images, *_ = write_images(tmp_path, labels=(3, 7, 9))
    data = load_dataset(tmp_path)
    assert (data.classes, data.image_shape, data.train.y[:4].tolist()) == (
        ("3", "7", "9"),
        (4, 5),
        [0, 1, 2, 0],
    )
    np.testing.assert_allclose(data.train.x * 255, images.reshape(96, 20), rtol=1e-6)


@pytest.mark.parametrize("rename", [str, lambda name: name[:-3], lambda name: name[:-3].replace("-idx", ".idx")])
def test_unpacked_files_are_the_same_data(tmp_path, rename):
    write_images(tmp_path)
    packed = load_dataset(tmp_path).fingerprint
    for name in IDX_FILES:
        content = gzip.decompress((tmp_path / name).read_bytes())
        (tmp_path / name).unlink()
        (tmp_path / rename(name)).write_bytes(content)
    assert load_dataset(tmp_path).fingerprint == packed


def test_other_files_in_mnists_place_are_not_passed_off(tmp_path, caplog):
    write_images(tmp_path / "data-dir" / "mnist")
    assert len(load_dataset("mnist").train.y) == 96
    assert "differ from the official mnist" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (0, gzip.compress(IMAGES)[:-12], "truncated"),
        (0, IMAGES[:-1], "truncated"),
        (0, b"", "truncated"),
        (0, IMAGES + b"x", "holds more"),
        (0, bytes([0, 0, 8, 3]) + b"\xff" * 12, "truncated"),
        (0, b"<!DOCTYPE html><html></html>", "web page"),
        (0, b"version https://git-lfs.github.com/spec/v1", "not an IDX file"),
        (0, idx_bytes(np.zeros(96)), "swapped"),
        (0, idx_bytes(np.zeros((0, 4, 5))), "no examples"),
        (1, idx_bytes(np.arange(95) % 3), "95 labels"),
        (2, idx_bytes(np.zeros((30, 5, 4))), "pixels"),
        (3, idx_bytes(np.full(30, 11)), "label 11"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, file, content, cause):
    write_images(tmp_path)
    (tmp_path / IDX_FILES[file]).write_bytes(content)
    with pytest.raises(DataError, match=cause) as caught:
        load_dataset(tmp_path)
    assert IDX_FILES[file] in str(caught.value)


@given(place=st.integers(0, 10**6), byte=st.integers(1, 255))
def test_a_flipped_byte_never_changes_the_data_silently(tmp_path_factory, place, byte):
    array = np.arange(60).reshape(3, 4, 5)
    content = bytearray(gzip.compress(idx_bytes(array), mtime=0))
    content[place % len(content)] ^= byte
    path = tmp_path_factory.mktemp("idx") / "images.gz"
    path.write_bytes(content)
    try:
        assert read_idx(path, 3).tolist() == array.tolist()
    except DataError as error:
        assert str(path) in str(error)


def test_unknown_names_and_incomplete_folders(tmp_path):
    with pytest.raises(DataError, match="Did you mean 'fashion_mnist'"):
        load_dataset("fashion-mnist")
    with pytest.raises(DataError, match="lacks train-images"):
        load_dataset(tmp_path)
