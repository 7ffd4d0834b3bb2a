import numpy as np
import pytest
from flax import nnx

import jaxbil


def test_what_cannot_fit_in_memory_or_does_not_exist_is_refused():
    wide = jaxbil.Interaction(*np.ones((2, 1, 10**6)), [[1]])
    many = jaxbil.Spectrum(np.ones((10**6, 1)), np.ones((10**6, 1, 1)))
    small = jaxbil.Interaction([[1]], [[1]], [[1], [-1]])
    for call, message in [
        (wide.matrices, "Select outputs"),
        (lambda: jaxbil.decompose(wide), "Lower k"),
        (lambda: jaxbil.strongest_interactions(wide, 0), "fewer inputs"),
        (lambda: jaxbil.function_similarity(wide, wide), "fewer inputs"),
        (lambda: jaxbil.spectrum_similarity(many, many), "fewer outputs"),
        (lambda: jaxbil.permutation_test(np.ones((1, 4 * 10**6)), [(0, 0)]), "Pass fewer"),
        (lambda: jaxbil.BilinearMLP(4, 2, layers=10**9, rngs=nnx.Rngs(0)), "layers must be .* from 1 to 1000"),
        (lambda: jaxbil.BilinearMLP(4, 2, width=10**7, rngs=nnx.Rngs(0)), "Lower width"),
        (lambda: jaxbil.CPModel(4, 2, rank=10**12, rngs=nnx.Rngs(0)), "Lower width or rank"),
        (lambda: jaxbil.mask_effect(small, [[1]], [0], [1], target=2), "class from 0 to 1"),
    ]:
        with pytest.raises(jaxbil.InputError, match=message):
            call()
