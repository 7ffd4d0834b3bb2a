import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal
from toy_task import interrupted

from jaxbil import InputError, sweep

# Each epoch's one step adds that epoch's number to the weight.
ADDING = sweep.Task(
    init=lambda key, hyper: {"w": jnp.zeros(())},
    draw=lambda key, data, rows: data[0],
    loss=lambda weights, batch, hyper: -weights["w"] * batch,
    optimizer=lambda hyper: optax.sgd(1.0),
    evaluate=lambda weights, data, hyper: {"w": weights["w"]},
    examples=1,
    batch_size=1,
    epochs=4,
    shuffle=lambda key, examples: jnp.arange(examples),
)


def test_each_epoch_trains_on_its_own_data_also_after_resuming(tmp_path):
    asked = []

    def power_of_ten(epoch):
        asked.append(epoch)
        return np.full(1, 10**epoch, np.float32)

    with interrupted(), sweep.claim(tmp_path, {}) as folder:
        sweep.train(ADDING, [{"seed": 0}], power_of_ten, folder=folder, progress=False)
    asked.clear()
    with sweep.claim(tmp_path, {}) as folder:
        trained = sweep.train(ADDING, [{"seed": 0}], power_of_ten, folder=folder, progress=False)
    assert trained.resumed_from_step == 1
    assert asked == [0, 1, 2, 3]
    assert_array_equal(trained.history(0)["w"], [1, 11, 111, 1111])


def test_an_epoch_of_another_shape_is_refused():
    with pytest.raises(InputError, match=r"epoch 1 is float32\[2\], but that of epoch 0 is float32\[1\]"):
        sweep.train(ADDING, [{"seed": 0}], lambda epoch: np.ones(epoch + 1, np.float32), progress=False)
