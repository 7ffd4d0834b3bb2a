import numpy as np
import pytest
from helpers import shared_data
from numpy.testing import assert_allclose
from scipy import ndimage

from jaxbil import centre_of_mass, load_dataset
from jaxbil.classifiers.datasets.dataset import centred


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
