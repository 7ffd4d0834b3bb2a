"""Small files that would take hours or all the memory. The limits are lowered where that keeps a test quick."""

import bz2
import gzip
import io
import types
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import idx_bytes
from PIL import Image

import jaxbil
from jaxbil import DataError, InputError, load_dataset
from jaxbil.classifiers.datasets import arrays, catalog
from jaxbil.classifiers.datasets.idx import read_idx
from jaxbil.language.text.files import documents
from jaxbil.storage import decoding

ROWS = "a,label\n" + "".join(f"{n / 4},{'xy'[n % 2]}\n" for n in range(1000))
TABLES = {
    "line 1, has more than 20,000 cells": "1," * 1_000_000,
    "line 1002, has more than 20,000 cells": ROWS + "1," * 1_000_000,
    "line 1002, has 19,001 cells, far more than the other rows": ROWS + "," * 19_000,
    "more than 10,000 features": "a," * 10_001 + "label",
    "most of them empty": "a," * 5000 + "label" + "\n" * 5000,
    "each in at most 1,000 characters": "a" * 5000 + ROWS,
    "line 1002, has more than 1,000 characters in column 'label'": ROWS + "1," + "x" * 5000,
}


@pytest.mark.parametrize("message", TABLES)
def test_a_table_of_absurd_shape_is_refused(tmp_path, message):
    (tmp_path / "data.csv").write_text(TABLES[message])
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path / "data.csv")


def test_commas_in_a_quoted_cell_do_not_count_as_columns(tmp_path):
    rows = ROWS.replace("label\n", "label,remark\n") + '1,x,"' + "so, " * 30_000 + '"\n'
    (tmp_path / "data.csv").write_text(rows)
    assert load_dataset(tmp_path / "data.csv", drop_columns="remark").features == ("a",)


def test_categories_that_give_too_many_features_are_refused():
    frame = pd.DataFrame([[f"c{n // 2}"] * 41 for n in range(500)])
    with pytest.raises(DataError, match="more than 10,000 features"):
        load_dataset((frame, [0, 1] * 250))


def test_a_table_too_wide_to_analyse_is_refused_before_training(tmp_path, monkeypatch, trained_members):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=10**9))
    x = np.random.default_rng(0).normal(size=(20, 10_000))
    with pytest.raises(InputError, match="products of 10,000 features"):
        jaxbil.run_experiment(jaxbil.VisionConfig(batch_size=4), tmp_path / "run", data=(x, [0, 1] * 10))
    assert not trained_members


def test_a_line_of_millions_of_json_values_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text("[" + "{}," * 1_100_000 + "{}]")
    with pytest.raises(DataError, match="line 1, has more than 2,000,000 commas and brackets"):
        list(documents(tmp_path))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("a.txt.gz", b"story\n" * 20_000, lambda path: list(documents(path))),
        ("a.csv.gz", b"a,label\n" + b"1,x\n" * 30_000, load_dataset),
        ("idx", idx_bytes(np.zeros((100, 30, 30))), lambda path: read_idx(path, 3)),
        ("usps", b"1 1:1\n" * 20_000, lambda path: catalog.read_libsvm(path, 4)),
    ],
    ids=["text", "table", "idx", "libsvm"],
)
def test_a_decompression_bomb_is_stopped(tmp_path, monkeypatch, compress, name, content, read):
    monkeypatch.setattr(decoding, "_SAMPLE", 50_000)
    (tmp_path / name).write_bytes(compress(content))
    with pytest.raises(DataError, match="more than 100 times its size"):
        read(tmp_path / name)


def test_an_archive_of_arrays_is_judged_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_ANY_RATIO", 10**5)
    np.savez_compressed(tmp_path / "bomb.npz", x=np.zeros((4, 10**5)), y=[0, 1] * 2)
    with pytest.raises(DataError, match="more than 100 times its size"):
        load_dataset(tmp_path / "bomb.npz")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)})
    with zipfile.ZipFile(tmp_path / "short.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(DataError, match="x.npy is too short for its shape"):
        load_dataset(tmp_path / "short.npz")


def test_an_image_of_too_many_pixels_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    Image.new("L", (12, 12)).save(tmp_path / "a" / "1.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(DataError, match="1.png has more than 100 pixels"):
        load_dataset(tmp_path)


def test_a_libsvm_file_of_too_many_lines_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_MOST_LINES", 10)
    (tmp_path / "usps").write_text("1\n" * 11)
    with pytest.raises(DataError, match="more than 10 lines"):
        catalog.read_libsvm(tmp_path / "usps", 4)
