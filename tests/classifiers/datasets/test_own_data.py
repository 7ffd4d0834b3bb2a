import bz2
import io

import numpy as np
import pandas as pd
import pytest
from helpers import idx_bytes, shared_data, write_images
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image
from scipy import ndimage

from jaxbil import DataError, centre_of_mass, load_dataset
from jaxbil.classifiers.datasets.catalog_libsvm import read_libsvm
from jaxbil.classifiers.datasets.dataset_centring import centred

ROWS = [(f"{n / 4}", f"{-3 * n}", ("café", "tea")[n % 2]) for n in range(20)]
CLEAN = "größe,b,label\n" + "".join(",".join(row) + "\n" for row in ROWS)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def from_csv(folder, content, **options):
    (folder / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(folder / "data.csv", **options)


def test_a_table_is_split_and_standardised_by_its_training_rows(tmp_path):
    data = from_csv(tmp_path, CLEAN)
    assert (data.features, data.classes, np.bincount(data.test.y).tolist()) == (("größe", "b"), ("café", "tea"), [2, 2])
    assert "held out" in data.notes[0]
    assert_allclose([data.train.x.mean(0), data.train.x.std(0)], [[0, 0], [1, 1]], atol=1e-6)
    mean, deviation = data.standardisation
    n = np.round(4 * (np.vstack([data.train.x, data.test.x]) * deviation + mean)[:, 0])
    assert sorted(n) == list(range(20))
    assert (n % 2).tolist() == [*data.train.y, *data.test.y]


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS,
        SEMICOLONS.encode("utf-32"),
        "sep=;\n" + SEMICOLONS,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "Drinks, by label;;\n;;\n" + SEMICOLONS.replace("\n", "\r\n;;\r\n"),
        CLEAN.replace(",", ", ").replace("label", "Label ").replace("\n", ",,\r"),
        "größe,b,label\n" + "".join(f'"{a.replace(".", ",")}","{b}","{c}"\n' for a, b, c in ROWS),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
    ],
    ids=range(10),
)
def test_a_csv_as_people_save_it_is_the_same_data(tmp_path, content):
    clean, data = from_csv(tmp_path, CLEAN), from_csv(tmp_path, content)
    assert (data.fingerprint, data.features, data.classes) == (clean.fingerprint, clean.features, clean.classes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.5,", ","), "line 4, has a missing value in column 'größe'"),
        (CLEAN.replace("0.5,", "NaN,"), "line 4, has a missing value"),
        (CLEAN.replace("-6,café", "-6"), "line 4, has a missing value in column 'label'"),
        (CLEAN.replace("0.5,", "5 cm,"), "'5 cm' in column 'größe'"),
        (CLEAN.replace("0.5,", "0,5,"), "line 4, has more values"),
        (SEMICOLONS.replace("-6;", "1.200;"), "one decimal mark"),
        ('a,label\n"1,200",x\n3,y\n', "thousands or decimals"),
        (CLEAN.replace("label", "labels"), "Did you mean 'labels'"),
        (CLEAN.replace(",b,", ",Größe,"), "two columns named"),
        ("1,2,3\n4,5,6\n", "first row must name"),
        ("a,label\n" + "".join(f"1,{n}.5\n" for n in range(50)), "50 different labels"),
        ("a,label\n", "no examples"),
        ("a;label\n950;x\n1.200;y\n", "thousands or decimals"),
        ("a\tlabel\n950\tx\n1,200\ty\n", "thousands or decimals"),
        (CLEAN.replace("-6,café", '-6,"café'), "quote left open"),
        ("a,label\n1,0\n2,1\n3,NA\n", "missing label NA"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=range(17),
)
def test_a_bad_csv_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        from_csv(tmp_path, content)


@given(place=st.integers(0, len(CLEAN)), junk=st.text('",;\n\t .-e_x\0', max_size=4))
def test_a_damaged_csv_loads_or_is_refused(tmp_path_factory, place, junk):
    try:
        assert np.isfinite(
            from_csv(tmp_path_factory.mktemp("csv"), CLEAN[:place] + junk + CLEAN[place + 2 :]).train.x
        ).all()
    except DataError as error:
        assert "data.csv" in str(error)


def test_pixels_are_the_same_from_every_format(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8), np.repeat([2, 10], 10)
    expected = load_dataset((x, y))
    assert (expected.classes, expected.image_shape, expected.features) == (("2", "10"), (8, 8), None)
    np.savez(tmp_path / "data.npz", images=x[:, None] / np.float32(255), labels=y[:, None].astype(str))
    (tmp_path / "idx").mkdir()
    (tmp_path / "idx" / "my-train-images-idx3-ubyte").write_bytes(idx_bytes(x))
    (tmp_path / "idx" / "my-train-labels-idx1-ubyte").write_bytes(idx_bytes(y))
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / "images" / f"{label:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(np.uint16) * 257 if number % 3 else image).save(folder / f"{number:02}.PNG")
        for stray in (".DS_Store", "Thumbs.db", "._01.png"):
            (folder / stray).write_text("stray")
    sheet = io.StringIO()
    np.savetxt(
        sheet,
        np.column_stack([y, x.reshape(20, -1)]),
        "%d",
        ",",
        header="digit," + ",".join(f"pixel{n}" for n in range(64)),
        comments="",
    )
    found = [
        from_csv(tmp_path, sheet.getvalue(), label="digit"),
        *(load_dataset(tmp_path / n) for n in ("data.npz", "idx", "images")),
    ]
    assert {(data.fingerprint, data.classes) for data in found} == {(expected.fingerprint, expected.classes)}


def test_colour_images_of_any_size_with_their_own_split(tmp_path):
    for split, name, size in [("train", "red", (200, 100)), ("train", "blue", (200, 100)), ("test", "red", (9, 30))]:
        (tmp_path / split / name).mkdir(parents=True)
        Image.new("RGBA", size, name).save(tmp_path / split / name / "1.png")
    data = load_dataset(tmp_path)
    assert (data.image_shape, data.classes, data.test.y.tolist()) == ((32, 64, 3), ("blue", "red"), [1])
    assert (data.test.x.reshape(-1, 3) == [1, 0, 0]).all()
    assert load_dataset(tmp_path, image_size=8).image_shape == (4, 8, 3)
    (tmp_path / "train" / "red" / "2.jpg").write_text("no image")
    with pytest.raises(DataError, match="2.jpg"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((np.ones((4, 3)), [0, 1, 0]), "4 examples but 3 labels"),
        ((np.ones((4, 3)), np.eye(4)), "one-hot"),
        (([[0, 1], [np.nan, 2]], [0, 1]), "missing or infinite value in example 1"),
        ({"x_train": np.ones((4, 3)), "y_train": [0, 1, 0, 1], "x_test": np.ones((4, 3))}, "Name the arrays"),
        ((np.eye(3), ["a", "b", None]), "missing label in example 2"),
        ((np.zeros((4, 3, 3)), [0, 1, 0, 1]), "Every pixel"),
        (
            {"x": np.eye(4).reshape(4, 2, 2), "y": [0, 1] * 2, "x_val": np.full((1, 2, 2), 255), "y_val": [0]},
            "Scale both alike",
        ),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(DataError, match=message):
        load_dataset(arrays)


def test_labels_that_look_like_slips(tmp_path):
    assert from_csv(tmp_path, CLEAN.replace("-6,café", "-6,cafe\N{COMBINING ACUTE ACCENT}")).classes == ("café", "tea")
    assert "['tae'] have one example" in from_csv(tmp_path, CLEAN.replace("-3,tea", "-3,tae")).notes[0]
    for slip in ("Tea", "tea."):
        with pytest.raises(DataError, match=f"(?=.*'{slip}').*'tea'.*differ only in case or form"):
            from_csv(tmp_path, CLEAN.replace("-3,tea", f"-3,{slip}"))
    for names in (["yes", "no", "No"], ["m", "M", "f"]):
        with pytest.raises(DataError, match="differ only in case"):
            load_dataset((np.eye(6), names * 2))
    assert len(load_dataset((np.eye(20), list("abcdeABCDE") * 2)).classes) == 10
    with pytest.raises(DataError, match="one row labelled 'Total'"):
        from_csv(tmp_path, CLEAN + "47.5,-570,Total\n")
    assert load_dataset((np.eye(6), ["AA", "Aa", "aa"] * 2)).classes == ("AA", "Aa", "aa")
    assert load_dataset((np.eye(4), ["1.1", "1.10"] * 2)).classes == ("1.1", "1.10")
    assert load_dataset((np.eye(4), ["é".encode(), b"e"] * 2)).classes == ("e", "é")


RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 3))
MEASURED = RANDOM.normal(50, 10, 600)


@pytest.mark.parametrize(
    "labels",
    [
        (MEASURED / 10).round(1),
        (MEASURED / 10).round(1).astype(np.float32),
        [f"{value / 10:.1f}".replace(".", ",") for value in MEASURED],
        [f"{value / 10:.1f} kg" for value in MEASURED],
        [f"{value / 10:.1f}" if value < 70 else ">7" for value in MEASURED],
        MEASURED.round(),
        1000 * MEASURED.astype(int),
        RANDOM.integers(18, 80, 600),
        RANDOM.geometric(0.1, 600),
        np.resize(np.repeat(np.arange(30), 3 + np.minimum(np.arange(30), np.arange(30)[::-1])), 600),
        [f"{20_000 * int(value):,}" for value in MEASURED],
    ],
    ids=range(11),
)
def test_a_measurement_is_not_taken_for_classes(tmp_path, labels):
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.assign(label=labels).to_csv(tmp_path / "data.csv", index=False)
    np.savez(tmp_path / "data.npz", x=X, y=labels)
    for source in (tmp_path / "data.csv", tmp_path / "data.npz", (X, labels), (frame, pd.Series(labels))):
        with pytest.raises(DataError, match="seem to be a measurement.*no regression"):
            load_dataset(source)


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM.integers(0, 100, 600),
        RANDOM.integers(1, 11, 600) / 2,
        RANDOM.integers(3, 10, 600),
        RANDOM.choice(RANDOM.integers(10_000, 99_999, 40), 600),
        np.arange(600) % 30 + 101,
        [f"c{value / 10:.1f}" for value in MEASURED],
    ],
    ids=["class numbers", "half stars", "grades", "codes", "balanced codes", "lettered"],
)
def test_classes_may_be_numbers(labels):
    assert len(load_dataset((X, labels)).classes) == len(set(labels))


@pytest.mark.parametrize("x", [X[:100], np.random.default_rng(0).random((100, 4, 4))], ids=["table", "images"])
def test_copies_of_an_example_are_never_in_both_splits(x):
    data = load_dataset((np.concatenate([x, x]), [0, 1] * 100))
    train, test = ({row.tobytes() for row in split.x} for split in (data.train, data.test))
    assert (len(train), len(test), len(train & test), len(data.test.y)) == (80, 20, 0, 40)
    assert "100 of its examples are copies" in " ".join(data.notes)


@pytest.mark.parametrize(("levels", "shape"), [(5, (500, 7)), (2, (300, 12))])
def test_copies_are_found_in_a_table_of_few_values(levels, shape):
    x = np.random.default_rng(0).integers(levels, size=shape)
    x = np.concatenate([x, x])
    data = load_dataset((x, x[:, 0] > 0))
    train, test = ({row.tobytes() for row in split.x} for split in (data.train, data.test))
    assert not train & test


def test_categories_that_repeat_by_chance_are_no_copies():
    frame = pd.DataFrame(np.random.default_rng(0).choice(list("vwxyz"), (2000, 4)), columns=list("abcd"))
    assert "copies" not in " ".join(load_dataset((frame, frame["a"] == frame["b"])).notes)


def test_rows_that_repeat_by_chance_are_split_like_any_others():
    x = (X > 0).astype(int)
    data = load_dataset((x, x[:, 0] ^ x[:, 1]))
    assert [len(np.unique(split.x, axis=0)) for split in (data.train, data.test)] == [8, 8]
    rounded = np.random.default_rng(0).normal(size=(5000, 4)).round(1)
    assert len(np.unique(rounded, axis=0)) < 4995
    assert "copies" not in " ".join(load_dataset((rounded, rounded[:, 0] > 0)).notes)


def test_arrays_that_are_not_used_are_named():
    data = load_dataset({"x_training": X, "y_training": X[:, 0] > 0, "x_more": X})
    assert "x_more were left out" in data.notes[0]


def test_an_idx_folder_with_a_test_split_that_cannot_be_read_is_refused(tmp_path):
    write_images(tmp_path / "idx")
    (tmp_path / "idx" / "README.txt").write_text("Digits.")
    assert load_dataset(tmp_path / "idx").notes == ()
    for path in list(tmp_path.glob("idx/t10k*")):
        path.rename(path.with_name("other-" + path.name))
    with pytest.raises(DataError, match="mixes data sets"):
        load_dataset(tmp_path / "idx")
    for path in list(tmp_path.glob("idx/other*")):
        path.rename(path.with_name(path.stem.removeprefix("other-") + ".zip"))
    with pytest.raises(DataError, match="t10k-images-idx3-ubyte.zip.*would be left out"):
        load_dataset(tmp_path / "idx")


def test_numbered_columns_are_features_unless_they_look_like_pixels(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 64)))
    assert load_dataset((table.add_prefix("gene"), [0, 1] * 5)).features[0] == "gene0"
    assert from_csv(tmp_path, table.assign(label=[0, 1] * 5).to_csv()).image_shape == (64,)
    assert from_csv(tmp_path, (table > 0).astype(int).assign(label=[0, 1] * 5).to_csv()).image_shape == (8, 8)


@pytest.mark.parametrize(("dtype", "white"), [(np.int32, 100), (np.float32, 255), (np.float32, 1), (np.uint16, 4095)])
def test_deep_images_keep_their_levels_and_splits_are_found_by_word(tmp_path, dtype, white):
    image = np.linspace(0, white, 64).reshape(8, 8).astype(dtype)
    for place in ("seg_train/train", "seg_train/bus", "seg_test/bus"):
        (tmp_path / "all" / place).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "all" / place / "1.tif")
    data = load_dataset(tmp_path / "all")
    assert (data.classes, len(data.test.y)) == (("bus", "train"), 1)
    assert_allclose(data.train.x[0], image.ravel() / white, atol=1e-6)
    with pytest.raises(DataError, match="the folder just above them"):
        load_dataset(tmp_path)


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


def test_centring_matches_a_plain_shift():
    images = np.zeros((3, 12, 10))
    images[:2, 1:6, 2:6] = np.random.default_rng(0).random((2, 5, 4))
    expected = [
        ndimage.shift(i, np.subtract((6, 5), ndimage.center_of_mass(i)), order=1, mode="grid-constant")
        for i in images[:2]
    ]
    assert_allclose(centre_of_mass(images), [*expected, images[2]], atol=1e-5)


@pytest.mark.real_data
def test_the_real_emnist_and_usps_look_like_mnist():
    shared_data("usps"), shared_data("emnist-subset")
    mnist = centred(load_dataset("mnist_sample"), (28, 28)).test
    templates = np.stack([mnist.x[mnist.y == digit].mean(0) for digit in range(10)])
    for name in ("usps", "emnist_digits"):
        x, y = centred(load_dataset(name), (28, 28), (20, 20) if name == "usps" else None).test
        assert np.mean((x @ (templates.T / np.linalg.norm(templates, axis=1))).argmax(1) == y) > 0.65


@pytest.mark.parametrize("option", [{"label": "digit"}, {"encoding": "cp1251"}, {"image_size": 8}])
def test_an_option_for_another_kind_of_data_is_refused(option, tmp_path):
    (tmp_path / "train.csv").write_text("a,label\n1,0\n")
    np.savez(tmp_path / "a.npz", x=np.eye(4), y=np.arange(4) % 2)
    tables = [tmp_path, tmp_path / "train.csv"] if "image_size" in option else []
    for data in ("mnist_sample", tmp_path / "a.npz", (np.eye(4), np.arange(4) % 2), *tables):
        with pytest.raises(ValueError, match=f"{next(iter(option))} applies to .* has no effect"):
            load_dataset(data, **option)
