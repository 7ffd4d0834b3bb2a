"""The program that measures a sweep's classifiers on an accelerator."""

import jax
import numpy as np
import pytest
from compiled import harness

import jaxbil
from jaxbil.classifiers.datasets.dataset import Split
from jaxbil.classifiers.studies.models import checked, working_bytes
from jaxbil.classifiers.studies.vision.one_layer import decomposed
from jaxbil.study.measuring import chunk_program


@pytest.mark.parametrize(("members", "width", "classes"), [(20, 256, 10), (2, 512, 100), (50, 16, 2)])
def test_all_members_are_measured_in_one_program_within_its_estimate(members, width, classes, target):
    shapes = {"embed.weight": (width, 784), "blocks.0.weight": (2 * width, width), "head.weight": (classes, width)}
    stacked = {name: jax.ShapeDtypeStruct((members, *shape), np.float32) for name, shape in shapes.items()}
    test = Split(jax.ShapeDtypeStruct((10_000, 784), np.float32), jax.ShapeDtypeStruct((10_000,), np.int32))
    program = chunk_program(lambda weights, test: checked(decomposed, jaxbil.BilinearMLP.from_weights(weights), test))

    one = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
    estimate = members * working_bytes(one, 10_000) + 4 * 10_000 * 785
    assert estimate < harness.V5E_BYTES
    target.check(f"Measuring {members} classifiers of width {width}", program, stacked, test, budget=estimate)
