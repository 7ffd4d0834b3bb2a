"""What a circuits run holds, and in which memory."""

import re
import sys
import types

import jax
import numpy as np
import pytest
from helpers import random_form
from planted import WIDTH, make_sae, saved_config, stories

import jaxbil
from jaxbil.cli import main
from jaxbil.language.circuits import eigenpairs, memory
from jaxbil.language.circuits.site import batch_tokens
from jaxbil.language.circuits.stages import SharedStages
from jaxbil.runtime import backends, devices
from jaxbil.storage.stage import Stage
from jaxbil.tensor.interaction import Interaction

FEATURES = 2 * WIDTH  # more than the MLP has outputs, so that the form stays factored


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    rows = np.random.default_rng(0).standard_normal((FEATURES, WIDTH))
    jaxbil.save_model(make_sae(rows, rows, "mlp-out"), folder / "wide")
    return saved_config(folder).replace(sae_out=folder / "wide", ranks=4, leading=1, ablations=0, documents=20)


@pytest.mark.slow
def test_a_run_keeps_to_its_budget_and_never_builds_every_features_hidden_weights(config, tmp_path, monkeypatch):
    built, budgets = [], []
    multiply_out, decomposer = Interaction.__getattr__, eigenpairs.Decomposer

    def watched(form, name):
        built.extend([form.n_outputs] if name == "out" else [])
        return multiply_out(form, name)

    def budgeted(*arguments, memory_budget, **options):
        budgets.append(memory_budget)
        return decomposer(*arguments, memory_budget=memory_budget, **options)

    monkeypatch.setattr(Interaction, "__getattr__", watched)
    monkeypatch.setattr(eigenpairs, "Decomposer", budgeted)
    jaxbil.run_experiment(config, tmp_path, memory_budget=1e8)
    [budget] = budgets
    assert 0.99e8 < budget < 1e8  # less the weights

    circuits = jaxbil.Circuits(jaxbil.load_transformer(config.model), 0, jaxbil.load_sae(config.sae_out))
    a, b = np.eye(WIDTH)[:2]
    products = circuits.products(a, b).sort_values("feature")["product"]
    circuits.search()
    circuits.correlation(stories(5))
    assert FEATURES not in built
    np.testing.assert_allclose(products, 2 * circuits.form.matrices()[:, 0, 1], atol=1e-5)
    assert FEATURES in built


@pytest.mark.parametrize("command", ["circuits", "quadratic"])
def test_a_budget_that_is_too_small_is_refused_before_any_work(command, config, tmp_path, capsys, monkeypatch):
    flags = ["--layer", "0", "--sae-out", config.sae_out] if command == "circuits" else []
    flags += ["--text", config.dataset, "--out", str(tmp_path / "run"), "--memory-budget", "1MB"]
    assert main([command, config.model, *flags]) == 2
    message = capsys.readouterr().err
    assert "on a device, where the memory budget is 1.0 MB" in message
    assert not (tmp_path / "run").exists()
    # Its remedy is enough: the next thing to stop the run is no lack of memory.
    [enough] = re.findall(r"working memory, with .*\. Raise --memory-budget to (\d+MB)\.", message)
    monkeypatch.setattr("jaxbil.study.steps.lock_folder", lambda *_, **__: sys.exit("claimed"))
    with pytest.raises(SystemExit, match="claimed"):
        main([command, config.model, *flags[:-1], enough])


@pytest.mark.parametrize(
    ("backend", "chips", "host", "message"),
    [
        (backends.TPU, 8, 10**12, "takes 16.1 GB on a device, which has 16.0 GB. .* Lower the ranks"),
        (backends.TPU, 16, 10**11, "takes 128.8 GB, and this machine has 100.0 GB. Lower the ranks"),
        (backends.TPU, 16, 10**12, None),
        (backends.CPU, 1, 10**11, "takes 128.8 GB, and this machine has 100.0 GB"),
        (backends.CPU, 1, 13 * 10**10, None),
    ],
)
def test_eigenvectors_are_checked_against_each_memory_that_holds_them(backend, chips, host, message, monkeypatch):
    monkeypatch.setattr(backends, "current", lambda: backend)
    monkeypatch.setattr(jax, "local_device_count", lambda: chips)
    monkeypatch.setattr(devices, "device_memory", lambda: 16 * 10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=host))
    if message is None:
        assert memory.check_size(131_072, 60, 4096) is None
    else:
        with pytest.raises(jaxbil.InputError, match=message):
            memory.check_size(131_072, 60, 4096)


def test_a_cpu_reads_the_eigenvectors_where_they_lie(tmp_path):
    if not backends.current().is_host or jax.local_device_count() > 1:
        pytest.skip("needs one CPU device")
    vectors = eigenpairs.decompose_in_stages(random_form(), 2, SharedStages(Stage(tmp_path))).vectors
    assert devices.split_by_row(vectors).unsafe_buffer_pointer() == vectors.ctypes.data


def test_only_a_very_wide_sae_gets_smaller_batches():
    assert [batch_tokens(features) for features in (1, 32_768, 36_864, 131_072)] == [4096, 4096, 2048, 1024]
