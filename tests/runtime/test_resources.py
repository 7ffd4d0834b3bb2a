"""Work handed to other threads comes back as if this one had done it."""

import jax
import jax.numpy as jnp
import pytest

from jaxbil.runtime.resources import in_threads, one_ahead


def test_items_made_ahead_keep_their_order_and_the_callers_precision():
    with jax.enable_x64(True):
        items = list(one_ahead(jnp.asarray(float(number)) for number in range(5)))
    assert [(float(item), item.dtype) for item in items] == [(number, jnp.float64) for number in range(5)]


def test_threads_multiply_at_the_callers_precision():
    def program(_):
        return jax.jit(lambda x: x @ x).lower(jnp.ones((2, 2))).as_text()

    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in next(in_threads(program, [0], 1))
    assert "HIGHEST" not in next(in_threads(program, [0], 1))


def test_an_error_in_making_an_item_arrives_after_the_items_before_it():
    items = one_ahead(1 / number for number in (2, 1, 0))
    assert [next(items), next(items)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_a_caller_who_stops_early_leaves_all_but_one_item_unmade():
    source = iter(range(10))
    items = one_ahead(source)
    assert next(items) == 0
    items.close()
    assert next(source) == 2
