import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

from jaxbil import DataError, InputError, load_dataset
from jaxbil.storage import decoding

pytestmark = pytest.mark.both_stacks

LABELS = ["x", "y"] * 3


def write(path, delimiter=",", encoding="utf-8", **columns):
    """A table of six rows, unless the columns say otherwise."""
    pd.DataFrame({"label": LABELS, **columns}).to_csv(path, sep=delimiter, encoding=encoding, index=False)
    return path


def loaded(folder, delimiter=",", **columns):
    """The same rows as both splits, so that all are there and in order."""
    for name in ("train.csv", "test.csv"):
        write(folder / name, delimiter, **columns)
    return load_dataset(folder)


def values(data, split="train"):
    mean, deviation = data.standardisation
    return getattr(data, split).x * deviation + mean


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("train.csv", "val.csv", []),
        ("train_latest.csv", "validation.csv", ["latest.csv"]),
        ("train.csv", "testSet.csv", ["val.csv"]),
        ("mnisttrain.csv", "mnisttest.csv", []),
        ("train_val.csv", "test.csv", ["constraints.csv"]),
    ],
)
def test_splits_are_found_by_whole_words(tmp_path, train, test, others):
    for number, name in enumerate([train, test, *others]):
        write(tmp_path / name, a=np.arange(6) + 10 * number)
    data = load_dataset(tmp_path)
    assert_allclose([values(data).min(), values(data, "test").min()], [0, 10], atol=1e-5)
    assert data.notes == tuple(f"Its files {name} were left out." for name in others)


@pytest.mark.parametrize("name", ["train_latest.csv", "train_test.csv"])
def test_a_file_is_never_in_both_splits(tmp_path, name):
    write(tmp_path / name, a=range(6))
    data = load_dataset(tmp_path)
    assert len(data.train.y) + len(data.test.y) == 6


def test_two_files_for_one_split_are_refused(tmp_path):
    for name in ("train.csv", "test_a.csv", "test_b.csv"):
        write(tmp_path / name, a=range(6))
    with pytest.raises(DataError, match="test_a.csv and test_b.csv for one split"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("name", ["eval.log", "test.R", "train_1.png", "train_images/1.png", "Icon\r", "thumbs.db"])
def test_logs_scripts_and_pictures_are_no_part_of_a_table(tmp_path, name):
    write(tmp_path / "train.csv", a=range(6))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert load_dataset(tmp_path).features == ("a",)


@pytest.mark.parametrize("name", ["test.xlsx", "train-00001-of-00002.parquet", "val/data.csv"])
def test_a_part_of_a_split_that_cannot_be_read_is_refused(tmp_path, name):
    write(tmp_path / "train.csv", a=range(6))
    for other in ("README.txt", "train.py", "train.csv.zip", "train_config.json"):
        (tmp_path / other).touch()
    assert "Its files train.csv.zip, train_config.json were left out." in load_dataset(tmp_path).notes
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(DataError, match=f"has {name.partition('/')[0]} beside train.csv"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("plot", ["plot.png", "figures/plot.png"])
def test_a_plot_beside_the_table_is_ignored(tmp_path, plot):
    write(tmp_path / "train.csv", a=range(6))
    (tmp_path / "figures").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / plot)
    assert load_dataset(tmp_path).features == ("a",)


def test_test_columns_are_matched_by_name(tmp_path):
    write(tmp_path / "train.csv", a=range(6), b=range(10, 16))
    write(tmp_path / "test.csv", b=range(10, 16), a=range(6))
    data = load_dataset(tmp_path)
    assert (data.train.x == data.test.x).all()
    write(tmp_path / "test.csv", a=range(6), c=range(6))
    with pytest.raises(DataError, match=r"only one has \['b', 'c'\]"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, drop_columns=["b", "c"]).features == ("a",)


@pytest.mark.parametrize(
    ("delimiter", "texts", "expected", "note"),
    [
        (",", ["900", "1,011", "1,234.5"], [900, 1011, 1234.5], None),
        (";", ["900", "1.011", "1.234.567"], [900, 1011, 1234567], None),
        (";", ["900", "1\u202f011", "1\u202f234,5"], [900, 1011, 1234.5], None),
        (";", ["900", "1,011", "0,5"], [900, 1.011, 0.5], None),
        (",", ["1.011", "2.500", "3.125"], [1.011, 2.5, 3.125], None),
        (";", ["1,011", "2,500", "3,125"], [1.011, 2.5, 3.125], "taken to mark decimals"),
        ("\t", ["900", "1.011", "2.5"], [900, 1.011, 2.5], None),
    ],
)
def test_thousands_and_decimals(tmp_path, delimiter, texts, expected, note):
    data = loaded(tmp_path, delimiter, income=texts * 2)
    assert_allclose(values(data)[:3, 0], expected, atol=1e-7 * max(expected))
    assert note in data.notes[0] if note else data.notes == ()


def test_another_columns_decimals_show_the_thousands(tmp_path):
    data = loaded(tmp_path, income=["900", "1,011", "2,500"] * 2, rate=["0.5"] * 6)
    assert_allclose(values(data)[:3, 0], [900, 1011, 2500], rtol=1e-6)
    assert "'income' was taken to mark thousands" in data.notes[0]


@pytest.mark.parametrize(("delimiter", "mark", "small"), [(";", ",", "900"), (",", ".", "900"), ("\t", ".", "90")])
def test_a_mark_that_may_mark_thousands_is_refused(tmp_path, delimiter, mark, small):
    with pytest.raises(DataError, match=f"line 3, has '1{mark}011' in column 'income'.*thousands or decimals"):
        loaded(tmp_path, delimiter, income=[small, f"1{mark}011", f"2{mark}500"] * 2)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["01", "1", "001"], ("001", "01", "1")),
        (["1", "1.0", "2"], ("1", "2")),
        (["02", "10", "01"], ("1", "2", "10")),
        (["Na", "K", "Nan"], ("K", "Na", "Nan")),
        ([str(10**17 + n) for n in range(3)], tuple(str(10**17 + n) for n in range(3))),
    ],
)
def test_labels_keep_what_tells_them_apart(tmp_path, labels, classes):
    assert loaded(tmp_path, a=range(6), label=labels * 2).classes == classes
    assert load_dataset((np.eye(6), labels * 2)).classes == classes


def test_an_encoding_is_never_guessed_and_can_be_given(tmp_path):
    path = write(tmp_path / "pets.csv", encoding="cp1251", a=range(6), label=["кот", "пёс"] * 3)
    with pytest.raises(DataError, match="line 2, is not UTF-8.*`encoding`"):
        load_dataset(path)
    assert load_dataset(path, encoding="cp1251").classes == ("кот", "пёс")
    with pytest.raises(InputError, match="got 'cyrilic'"):
        load_dataset(path, encoding="cyrilic")


def test_categories_become_a_feature_each(tmp_path):
    write(tmp_path / "train.csv", a=range(6), colour=["red", "blue", " red"] * 2)
    write(tmp_path / "test.csv", a=range(6), colour=["blue", "green", "red"] * 2)
    data = load_dataset(tmp_path)
    assert data.features == ("a", "colour=blue", "colour=red")
    assert_allclose(values(data)[:3, 1:], [[0, 1], [1, 0], [0, 1]], atol=1e-6)
    assert_allclose(values(data, "test")[:3, 1:], [[1, 0], [0, 0], [0, 1]], atol=1e-6)
    assert "'colour' holds categories" in data.notes[0]
    assert "Only the test rows have 'green'" in data.notes[1]


@pytest.mark.parametrize("slip", ["Red", "red.", "\uff52ed"])
def test_categories_that_look_alike_are_refused_also_between_splits(tmp_path, slip):
    write(tmp_path / "train.csv", colour=["red", "blue"] * 3)
    write(tmp_path / "test.csv", colour=[slip, "blue"] * 3)
    with pytest.raises(DataError, match=f"'colour'.*both 'red' and '{slip}'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["red", ""] * 6, "line 3, has a missing value in column 'c'"),
        (["red", "NA"] * 6, "line 3, has a missing value in column 'c'.*If 'NA' is a name"),
        (["1", "unknown"] * 6, "line 3, has 'unknown' in column 'c', which is no plain number"),
        (["$5", "$7.50"] * 6, "Remove the units"),
        (["5 cm", "7 cm"] * 6, "Remove the units"),
        (["2024-01-02", "2024-01-03"] * 6, "is a date"),
        (list("abcdefghijkl"), "12 different texts in 12 rows"),
    ],
)
def test_text_that_is_no_category_is_refused_and_can_be_dropped(tmp_path, texts, message):
    path = write(tmp_path / "data.csv", a=range(12), c=texts, label=LABELS * 2)
    with pytest.raises(DataError, match=f"(?s){message}.*drop_columns"):
        load_dataset(path)
    assert load_dataset(path, drop_columns="C").features == ("a",)


def test_one_error_names_every_column_at_fault_by_its_line(tmp_path):
    path = write(tmp_path / "data.csv", note=["two\nlines", *"aaaaa"], a=[1, 2, "", 4, 5, 6], b=[1, 2, 3, "x", 5, 6])
    with pytest.raises(
        DataError, match=r"line 5, has a missing value in column 'a'.*\n.*line 6, has 'x' in column 'b'"
    ):
        load_dataset(path)


def test_rows_between_stray_quotes_are_not_taken_for_a_label(tmp_path):
    (tmp_path / "data.csv").write_text('a,label\n1,x\n2,"y\n3,"x"\n4,x\n')
    with pytest.raises(DataError, match="line 3.*quote left open"):
        load_dataset(tmp_path / "data.csv")


def test_identifiers_are_never_quantities(tmp_path):
    columns = {
        "PassengerId": range(12),
        "paid": [0, 1] * 6,
        "store_id": [7, 8, 90] * 4,
        "pipe_ID": np.arange(12) / 4,
        "customer_id": [f"C{n}" for n in range(12)],
    }
    path = write(tmp_path / "data.csv", **columns, label=LABELS * 2)
    for source in (path, (pd.DataFrame(columns), LABELS * 2), (pd.DataFrame(columns).iloc[:, :4], LABELS * 2)):
        data = load_dataset(source)
        assert data.features == ("paid", "store_id=7", "store_id=8", "store_id=90", "pipe_ID")
        assert "'PassengerId' holds identifiers, and was left out" in data.notes[0]
        assert "PassengerId" not in " ".join(load_dataset(source, drop_columns=["PassengerId"]).notes)


@pytest.mark.parametrize(
    ("name", "numbers", "message"),
    [
        ("Nr", np.arange(36) + 1, "seems to number the rows"),
        ("No", np.delete(np.arange(37) + 1001, 5), "seems to number the rows"),
        ("userid", np.arange(36) * 7, "seems to number the rows"),
        ("index", np.arange(36) / 8, "has fractions or repeats"),
        ("Index", np.arange(36) % 5, "has fractions or repeats"),
    ],
)
def test_a_column_that_may_or_may_not_number_the_rows_is_refused(tmp_path, name, numbers, message):
    path = write(tmp_path / "data.csv", **{name: numbers}, a=np.arange(36) / 2, label=LABELS * 6)
    with pytest.raises(DataError, match=f"{name!r}.*{message}.*drop_columns"):
        load_dataset(path)
    assert load_dataset(path, drop_columns=name).features == ("a",)


def test_what_cannot_be_dropped(tmp_path):
    path = write(tmp_path / "data.csv", age=range(6))
    with pytest.raises(DataError, match="Did you mean 'age'"):
        load_dataset(path, drop_columns=["ages"])
    with pytest.raises(DataError, match="the column to predict"):
        load_dataset(path, drop_columns=["label"])
    for source in ("mnist_sample", (np.eye(6), LABELS)):
        with pytest.raises(InputError, match="drop_columns"):
            load_dataset(source, drop_columns=["age"])


FRAME = pd.DataFrame({"a": [0.5, 1, 4, 2, 8, 3], "n": range(6), "colour": ["red", "blue", "red"] * 2})


@pytest.mark.parametrize(
    "x",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.astype(object),
        FRAME.astype({"colour": "category"}),
        pd.get_dummies(FRAME),
        pd.get_dummies(FRAME, sparse=True),
        pd.get_dummies(FRAME).convert_dtypes(),
        pd.get_dummies(FRAME).to_numpy(),
    ],
    ids=range(8),
)
def test_a_frame_of_any_dtypes_is_the_same_data(x):
    expected = load_dataset((pd.get_dummies(FRAME).to_numpy(float), LABELS))
    data = load_dataset((x, pd.Series(LABELS, dtype="string")))
    assert_allclose(data.train.x, expected.train.x, atol=1e-6)
    assert data.train.y.tolist() == expected.train.y.tolist()


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "float32", "string", "category"])
def test_a_missing_value_in_a_frame_is_named(dtype):
    x = FRAME.assign(gap=pd.Series([1, 0, None, 1, 0, 1], dtype=dtype)).set_axis(list("uvwxyz"))
    with pytest.raises(DataError, match="example 2, has a missing .*in column 'gap'"):
        load_dataset((x, LABELS))


@pytest.mark.parametrize(("dtype", "reach"), [(np.int8, 120), (np.int16, 30_000), (np.float16, 60_000)])
def test_a_feature_that_spans_its_dtype_is_standardised(dtype, reach):
    x = np.linspace(-reach, reach, 20).astype(dtype)[:, None]
    assert load_dataset((x, [0, 1] * 10)).train.x.std() == pytest.approx(1)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_a_feature_beyond_a_floats_reach_is_refused(scale):
    with pytest.raises(DataError, match="'x0'.*Rescale"):
        load_dataset((scale * np.arange(6.0)[:, None], LABELS))


def test_a_table_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "LARGEST_UNPACKED", 1000)
    plain = write(tmp_path / "data.csv", a=np.arange(600) / 2, label=LABELS * 100)
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(DataError, match="unpacks to more than 1.0 kB"):
        load_dataset(tmp_path / "data.csv.gz")
    assert len(load_dataset(plain).train.y) == 480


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


def test_numbered_columns_are_features_unless_they_look_like_pixels(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 64)))
    assert load_dataset((table.add_prefix("gene"), [0, 1] * 5)).features[0] == "gene0"
    assert from_csv(tmp_path, table.assign(label=[0, 1] * 5).to_csv()).image_shape == (64,)
    assert from_csv(tmp_path, (table > 0).astype(int).assign(label=[0, 1] * 5).to_csv()).image_shape == (8, 8)
