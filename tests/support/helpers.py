"""Plain float64 references and small inputs that the tests share."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxbil import Interaction
from jaxbil.classifiers.datasets.catalog import IDX_FILES

FIXTURES = Path(__file__).parents[1] / "fixtures"
REAL_MODELS = (Path(__file__).parents[1] / "real-models.txt").read_text().split()


def random_form(seed=0, inputs=7, hidden=5, outputs=3, affine=False):
    rng = np.random.default_rng(seed)
    shapes = [(hidden, inputs), (hidden, inputs), (outputs, hidden)] + affine * [
        (outputs, inputs),
        (outputs,),
    ]
    return Interaction(*(rng.standard_normal(shape, np.float32) for shape in shapes))


def form_with_spectra(values, seed=0):
    """A form whose outputs have these eigenvalues, [outputs, inputs], in a random basis."""
    width = np.shape(values)[1]
    basis = np.linalg.qr(np.random.default_rng(seed).standard_normal((width, width)))[0]
    return Interaction(basis, basis, values)


def reference_matrices(form):
    left, right, out = (np.asarray(array, np.float64) for array in (form.left, form.right, form.out))
    matrices = (left.T * out[:, None]) @ right
    return (matrices + matrices.transpose(0, 2, 1)) / 2


def assert_eigenpairs(form, spectrum, tolerance=1e-3):
    """Everything that a Spectrum promises, against float64."""
    matrices = reference_matrices(form)
    values, vectors = np.asarray(spectrum.values, np.float64), np.asarray(spectrum.vectors, np.float64)
    truth = np.linalg.eigvalsh(matrices)
    top = np.maximum(np.abs(truth).max(1, keepdims=True), 1e-300)
    assert np.asarray(spectrum.converged).all()
    assert (np.diff(np.abs(values)) <= 0).all()
    expected = -np.sort(-np.abs(truth))[:, : spectrum.k]
    np.testing.assert_allclose(np.abs(values) / top, expected / top, atol=tolerance)
    residuals = np.linalg.norm(vectors @ matrices - values[..., None] * vectors, axis=-1)
    assert (residuals / top <= tolerance + 2e-6).all()
    np.testing.assert_allclose(np.asarray(spectrum.residuals) / top, residuals / top, atol=max(1e-5, tolerance / 2))
    np.testing.assert_allclose(vectors @ vectors.transpose(0, 2, 1) - np.eye(spectrum.k), 0, atol=2e-5)
    assert (vectors.max(-1) >= 0.998 * np.abs(vectors).max(-1)).all()


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()


def write_images(folder, train=96, test=30, labels=(0, 1, 2), seed=0):
    """A data set of 4 x 5 images, in which the row that is bright tells the class."""
    rng = np.random.default_rng(seed)
    arrays = []
    for count in (train, test):
        rows = np.arange(count) % len(labels)
        images = rng.integers(0, 80, (count, 4, 5))
        images[np.arange(count), rows] += 170
        arrays += [images, np.array(labels)[rows]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_FILES, arrays, strict=True):
        (folder / name).write_bytes(gzip.compress(idx_bytes(array)))
    return arrays


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unavailable(reason):
    """Skip for want of something optional, unless CI has promised to provide it."""
    (pytest.fail if os.environ.get("JAXBIL_TEST_EVERYTHING") else pytest.skip)(reason)


def open_alone(browser, runs, folder):
    """The page away from its folder and offline, with every complaint and request recorded."""
    page, trouble = browser.new_context(offline=True).new_page(), []
    url = shutil.copy(runs.path / "report.html", folder / "page.html").as_uri()
    page.on("pageerror", trouble.append)
    page.on("console", trouble.append)
    page.on("request", lambda request: request.url == url or trouble.append(request.url))
    page.goto(url)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page, trouble


def table_rows(table):
    """What a table in a browser shows: for each row, its cells by heading."""
    headings = table.locator("th").all_inner_texts()
    rows = (row.locator("td").all_inner_texts() for row in table.locator("tbody tr").all())
    return [dict(zip(headings, (" ".join(cell.split()) for cell in row), strict=True)) for row in rows]


def shared_data(name):
    path = Path(os.environ.get("JAXBIL_DATA_DIR", "no-such-folder"), name)
    return path if path.exists() else unavailable(f"JAXBIL_DATA_DIR has no {name}")
