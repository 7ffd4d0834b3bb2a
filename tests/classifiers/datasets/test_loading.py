import io

import numpy as np
import pytest
from helpers import idx_bytes
from PIL import Image

from jaxbil import DataError, load_dataset


def from_csv(folder, content, **options):
    (folder / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(folder / "data.csv", **options)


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


@pytest.mark.parametrize("option", [{"label": "digit"}, {"encoding": "cp1251"}, {"image_size": 8}])
def test_an_option_for_another_kind_of_data_is_refused(option, tmp_path):
    (tmp_path / "train.csv").write_text("a,label\n1,0\n")
    np.savez(tmp_path / "a.npz", x=np.eye(4), y=np.arange(4) % 2)
    tables = [tmp_path, tmp_path / "train.csv"] if "image_size" in option else []
    for data in ("mnist_sample", tmp_path / "a.npz", (np.eye(4), np.arange(4) % 2), *tables):
        with pytest.raises(ValueError, match=f"{next(iter(option))} applies to .* has no effect"):
            load_dataset(data, **option)


def test_unknown_names_and_incomplete_folders(tmp_path):
    with pytest.raises(DataError, match="Did you mean 'fashion_mnist'"):
        load_dataset("fashion-mnist")
    with pytest.raises(DataError, match="lacks train-images"):
        load_dataset(tmp_path)
