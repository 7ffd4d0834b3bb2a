import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image

from jaxbil import DataError, load_dataset

pytestmark = pytest.mark.both_stacks

PIXELS = np.linspace(0, 255, 24).astype(np.uint8).reshape(6, 4)


def save(folder, pixels, suffix="tif", **options):
    folder.mkdir(parents=True)
    for number, image in enumerate([pixels, np.where(pixels > 0, pixels, pixels.max())]):
        Image.fromarray(image).save(folder / f"{number}.{suffix}", **options)


def assert_all_there(data):
    """Both images of both classes."""
    second = [255, *PIXELS.ravel()[1:]]
    rows = np.vstack([data.train.x, data.test.x]) * 255
    assert_allclose(rows[rows[:, 0].argsort()], [PIXELS.ravel()] * 2 + [second] * 2, atol=1e-4)


@pytest.mark.parametrize(("suffix", "options"), [("tif", {}), ("tif", {"compression": "tiff_lzw"}), ("png", {})])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_an_image_stored_turned_comes_out_upright(tmp_path, suffix, options, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name in "ab":
        save(tmp_path / name, np.rot90(PIXELS, turns), suffix, exif=exif, **options)
    data = load_dataset(tmp_path)
    assert data.image_shape == (6, 4)
    assert_all_there(data)


@pytest.mark.parametrize(
    "deep", [PIXELS / np.float32(255), PIXELS.astype(np.uint16) * 16, PIXELS.astype(np.int32) * 257], ids=range(3)
)
def test_depths_with_different_whites_are_refused_by_name(tmp_path, deep):
    save(tmp_path / "a", deep)
    save(tmp_path / "b", PIXELS)
    with pytest.raises(DataError, match="times darker") as caught:
        load_dataset(tmp_path)
    assert all(str(tmp_path / name / "0.tif") in str(caught.value) for name in "ab")


def test_depths_with_one_white_may_be_mixed(tmp_path):
    save(tmp_path / "a", PIXELS.astype(np.float32))
    save(tmp_path / "b", PIXELS)
    assert_all_there(load_dataset(tmp_path))


def test_a_folder_is_never_in_both_splits(tmp_path):
    for name in "ab":
        save(tmp_path / "train_val" / name, PIXELS)
    data = load_dataset(tmp_path)
    assert len(data.train.y) + len(data.test.y) == 4


def test_splits_without_classes_are_not_taken_for_classes(tmp_path):
    for name in ("train", "test"):
        save(tmp_path / name, PIXELS)
    with pytest.raises(DataError, match="named as splits"):
        load_dataset(tmp_path)


def test_a_table_beside_classes_of_images_gets_a_note(tmp_path):
    for name in "ab":
        save(tmp_path / name, PIXELS)
    (tmp_path / "train.csv").write_text("file,label\n")
    data = load_dataset(tmp_path)
    assert data.classes == ("a", "b")
    assert "train.csv were left out" in data.notes[0]


def test_no_image_is_passed_over(tmp_path):
    save(tmp_path / "data" / "train" / "a", PIXELS)
    save(tmp_path / "elsewhere", PIXELS)
    (folder := tmp_path / "data" / "train" / "b").mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    for name in ("README.md", "0.xml", "Thumbs.db"):
        (folder / name).write_text("no image")
    assert_all_there(load_dataset(tmp_path / "data"))
    (folder / "scan.dcm").write_bytes(b"DICM")
    with pytest.raises(DataError, match="b/scan.dcm, which cannot be read as images"):
        load_dataset(tmp_path / "data")
    save(tmp_path / "data" / "train2" / "a", PIXELS)
    with pytest.raises(DataError, match="train and train2 for one split"):
        load_dataset(tmp_path / "data")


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
