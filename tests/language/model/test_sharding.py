"""Weights that are split over devices. tests/hosts/ has every family, and whole runs."""

import collections
from pathlib import Path

import jax
import numpy as np
import pytest
from families import TINY, expected_of
from numpy.testing import assert_allclose, assert_array_equal
from planted import planted, stories
from processes import call_on_devices
from quadratic_reference import with_tokenizer

import jaxbil
from jaxbil.language.circuits.prediction import Eigenpairs
from jaxbil.language.circuits.site import Observation
from jaxbil.language.circuits.tally import Tally
from jaxbil.runtime import backends, devices


def bytes_by_device(arrays):
    held = collections.Counter()
    for array in arrays:
        for shard in array.addressable_shards:
            held[shard.device.id] += shard.data.nbytes
    return [held[device] for device in sorted(held)]


def on_four_devices():
    folder = with_tokenizer("llama", Path("llama"))
    whole = jaxbil.load_transformer(folder)
    [total] = bytes_by_device(whole.weights().values())
    vectors = sum(array.nbytes for array in whole.weights().values() if array.ndim == 1)
    for options in ({"memory_budget": total}, {"memory_budget": 1, "shard": False}):
        assert bytes_by_device(jaxbil.load_transformer(folder, **options).weights().values()) == [total]
    jaxbil.save_model(whole, "stored")
    for path, options in (("stored", {"shard": True}), (folder, {"memory_budget": total - 1})):
        with jax.transfer_guard_device_to_device("disallow_explicit"):  # so no tensor was whole on a device first
            lm = jaxbil.load_transformer(path, **options)
        assert bytes_by_device(lm.weights().values()) == 4 * [vectors + (total - vectors) // 4]

    tokens, expected = expected_of("llama")
    logits = lm(tokens.repeat(4, 0))
    assert [shard.data.shape[0] for shard in logits.addressable_shards] == [1, 1, 1, 1]
    assert_allclose(logits, expected["logits"].repeat(4, 0), atol=1e-4)
    assert_allclose(lm(tokens), expected["logits"], atol=1e-4)
    jaxbil.export_model(lm, "exported")
    jax.tree.map(assert_array_equal, jaxbil.load_transformer("exported").weights(), whole.weights())

    lm, sae, *_ = planted(Path("tokenizer"))
    jaxbil.save_model(sae, "sae")
    assert bytes_by_device([jaxbil.load_sae("sae").weights()["encoder"]]) == [24 * 24 * 4]
    assert bytes_by_device([jaxbil.load_sae("sae", shard=True).weights()["encoder"]]) == 4 * [6 * 24 * 4]
    features = np.arange(3, 13)  # which four devices do not divide
    circuits = jaxbil.Circuits(lm, 0, sae)
    eigenpairs = Eigenpairs(jaxbil.decompose(circuits.form.select(features), 2), (1, 2), features)
    tally = Tally(circuits._site, eigenpairs, examples=False)
    assert bytes_by_device([tally._predict._terms[1]]) == 4 * [3 * 2 * 24 * 4]
    for batch in circuits._site.batches(stories(), size=64):
        tally.add(Observation(circuits._site, batch))
    np.save("table.npy", tally.state.correlations(eigenpairs).to_numpy())


@pytest.mark.slow
def test_four_devices_hold_a_quarter_each_and_give_the_results_of_one(tmp_path):
    call_on_devices(4, on_four_devices, tmp_path)
    lm, sae, *_ = planted(tmp_path / "tokenizer")
    expected = jaxbil.Circuits(lm, 0, sae).correlation(stories(), features=range(3, 13))
    assert_allclose(np.load(tmp_path / "table.npy"), expected, atol=1e-3)


def test_weights_that_no_device_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backends.TPU)
    monkeypatch.setattr(devices, "device_memory", lambda: 10_000)
    with pytest.raises(jaxbil.InputError, match=r"take 15\.\d kB on a device, which has 10.0 kB. Use more devices"):
        jaxbil.load_transformer(TINY / "llama")
    with pytest.raises(jaxbil.InputError, match="shard must be True, False or None"):
        jaxbil.load_transformer(TINY / "llama", shard="yes")
