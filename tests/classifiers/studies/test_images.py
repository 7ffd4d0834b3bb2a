"""Data that differs only in its names or units gives the same examples, and must not give the same run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES
from PIL import Image

import jaxbil
from jaxbil import StorageError

CONFIG = jaxbil.VisionConfig(regimes="wd", seeds=1, epochs=1, batch_size=16, width=4)
X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)).round(2), columns=["a", "b"])
Y = np.where(X["a"] * X["b"] > 0, "same", "opposite")
CHANGED = {
    "data_features": (X.rename(columns={"a": "age"}), Y),
    "data_classes": (X, np.char.add(Y, " sign")),
    "data_deviation": (X.assign(a=4 * X["a"]), Y),
}


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    return jaxbil.run_experiment(CONFIG, tmp_path_factory.mktemp("table") / "run", data=(X, Y), progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["finished", "interrupted", "without names in its config"])
def test_a_table_with_other_names_or_units_is_another_run(table_run, tmp_path, state):
    out = shutil.copytree(table_run.path, tmp_path / "run")
    if state == "interrupted":
        (out / "results.json").unlink()
    elif state != "finished":
        config = json.loads((out / "config.json").read_text())
        kept = {key: value for key, value in config.items() if key == "data_fingerprint" or not key.startswith("data_")}
        (out / "config.json").write_text(json.dumps(kept))
    for key, data in CHANGED.items():
        assert jaxbil.load_dataset(data).fingerprint == table_run.config["data_fingerprint"]
        with pytest.raises(StorageError, match=key):
            jaxbil.run_experiment(CONFIG, out, data=data)
    if state != "interrupted":
        X.assign(label=Y).to_csv(tmp_path / "same.csv", index=False)
        assert jaxbil.run_experiment(CONFIG.replace(dataset=tmp_path / "same.csv"), out).results == table_run.results


def test_a_stored_run_knows_its_images_under_other_class_names_or_in_another_shape(tmp_path):
    old = jaxbil.load_runs(shutil.copytree(FIXTURES / "format-2" / "runs" / "grown", tmp_path / "run"))
    config = jaxbil.VisionConfig(**{k: v for k, v in old.config.items() if k in jaxbil.VisionConfig.model_fields})
    data = jaxbil.load_dataset(FIXTURES / "format-2" / "images")

    def arrays(names, shape):
        for split in ("train", "test"):
            x, y = getattr(data, split)
            yield f"x_{split}", x.reshape(-1, *shape)
            yield f"y_{split}", np.array(list(names))[y]

    assert jaxbil.run_experiment(config, old.path, data=dict(arrays("012", (4, 5)))).results == old.results
    for key, names, shape in [("data_classes", "abc", (4, 5)), ("data_image_shape", "012", (5, 4))]:
        with pytest.raises(StorageError, match=f"\\({key} is [^;]*here\\)"):
            jaxbil.run_experiment(config, old.path, data=dict(arrays(names, shape)))


@pytest.mark.slow
def test_a_checkpoints_report_follows_the_names_of_the_class_folders(tmp_path):
    x, y = jaxbil.load_dataset(FIXTURES / "format-1" / "images").test
    for number, (image, label) in enumerate(zip((255 * x).astype(np.uint8), y, strict=True)):
        (folder := tmp_path / "images" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.reshape(4, 5)).save(folder / f"{number}.png")
    config = jaxbil.ClassifierConfig(
        checkpoint=FIXTURES / "format-1" / "classifier", dataset=tmp_path / "images", residual=True
    )
    jaxbil.run_experiment(config, tmp_path / "run")
    (tmp_path / "images" / "c").rename(tmp_path / "images" / "cat")
    with pytest.raises(StorageError, match="data_classes"):
        jaxbil.run_experiment(config, tmp_path / "run")
    assert jaxbil.run_experiment(config, tmp_path / "run", overwrite=True).results["data"]["classes"][2] == "cat"
