"""A real process with several CPU devices, and the settings of a command. tests/hosts/ has several processes."""

import argparse
import os
import shutil
import subprocess
import sys
from unittest import mock

import jax
import pandas as pd
import pytest
from helpers import FIXTURES
from jax._src.clusters import OmpiCluster, SlurmCluster
from numpy.testing import assert_allclose
from planted import planted, stories
from processes import assert_same_weights, environment

import jaxbil
from jaxbil.cli import _keep_compilations, hosts

ON_THREE_DEVICES = """
import sys
from pathlib import Path
import jax, numpy as np
import jaxbil.report.drawing, toy_task
from helpers import assert_eigenpairs, random_form
from planted import planted, stories

jaxbil.report.drawing.Figure.encoded = lambda figure, file_format: b"blank"  # as in conftest.py
form = random_form(inputs=48, hidden=40, outputs=4).compose(after=np.tri(16, 4))
used, get = set(), jax.device_get
jax.device_get = lambda pairs: used.update(pairs[0].devices()) or get(pairs)
for method in ("dense", "iterative"):
    used.clear()
    assert_eigenpairs(form, jaxbil.decompose(form, 2, method=method))
    assert len(used) == 3, used
jax.device_get = get

lm, sae, *_ = planted(Path("tokenizer"))
circuits = jaxbil.Circuits(lm, 0, sae)
assert len(circuits._site.read(next(circuits._site.batches(stories())))["mlp-out"].devices()) == 3
circuits.correlation(stories()).to_csv("correlation.csv")

settings = jaxbil.load_runs("stored/finished").config
config = jaxbil.VisionConfig(**{key: settings[key] for key in jaxbil.VisionConfig.model_fields if key in settings})
jaxbil.run_experiment(config.replace(dataset="stored/images"), "stored/interrupted")

# Three devices do not divide the batch.
members = jaxbil.sweep.grid(seed=[0, 1], rate=[0.1], noise=[0.3])
split, apart = (toy_task.train(members, toy_task.masked_task(batch_axis)) for batch_axis in (0, None))
assert (split.devices, apart.devices) == (3, 2)
for index in range(2):
    np.testing.assert_allclose(split.weights(index)["w"], apart.weights(index)["w"], atol=1e-5)
    np.testing.assert_allclose(split.history(index)["loss"], apart.history(index)["loss"], rtol=1e-4)
"""


@pytest.mark.slow
def test_three_devices_give_the_results_of_one_and_resume_its_run(tmp_path):
    stored = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    done = subprocess.run(
        [sys.executable, "-c", ON_THREE_DEVICES], cwd=tmp_path, env=environment(3), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lm, sae, *_ = planted(tmp_path / "tokenizer")
    assert_allclose(
        pd.read_csv(tmp_path / "correlation.csv", index_col=0),
        jaxbil.Circuits(lm, 0, sae).correlation(stories()),
        atol=1e-3,
    )
    resumed = jaxbil.load_runs(stored / "interrupted")
    assert (resumed.results["devices"], resumed.results["resumed_from_step"]) == (2, 6)  # it has two members
    assert_same_weights(jaxbil.load_runs(stored / "finished"), resumed, seed=2)


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "5", "SLURM_PROCID": "4"}
SLURM |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2),2,1", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
SHARED_NODE = {**SLURM, "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}
MPI = {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "7"}


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({**SLURM, "SLURM_NODEID": "1", "SLURM_LOCALID": "0"}, "all"),
        ({**SLURM, "SLURM_NODEID": "3", "SLURM_LOCALID": "0"}, "all"),
        (SHARED_NODE, "4,5,6,7"),
        ({**SHARED_NODE, "CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_PER_TASK": "4"}, "all"),
        ({**SHARED_NODE, "CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}, "all"),
        ({**SHARED_NODE, "CUDA_VISIBLE_DEVICES": ""}, "1"),
        ({**SHARED_NODE, "JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        ({**SHARED_NODE, **MPI, "OMPI_COMM_WORLD_LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "6,7"),
    ],
)
def test_the_processes_of_a_host_share_all_its_gpus(variables, gpus, monkeypatch):
    """Through JAX's own detection, up to where it would connect."""
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("jax._src.distributed.config", mock.Mock(update=settings.__setitem__))
    monkeypatch.setattr("jax._src.distributed._jax", mock.Mock())
    monkeypatch.setattr("jax._src.distributed.global_state", type(jax._src.distributed.global_state)())
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    monkeypatch.setattr("jax._src.clusters.ClusterEnv._cluster_types", [OmpiCluster, SlurmCluster])
    monkeypatch.setattr("jax._src.distributed._get_mtls_kwargs", lambda *_: {}, raising=False)
    with hosts.joined(argparse.Namespace(distributed=True, coordinator=None, processes=None, process_id=None)):
        assert settings["jax_cuda_visible_devices"] == gpus
        assert "--xla_cpu_collective_timeout_seconds=604800" in os.environ["XLA_FLAGS"]  # the lead may work for days


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:abc", "127.0.0.1:99999", "http://127.0.0.1:1234"])
def test_a_coordinator_that_is_no_address_is_refused(address, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it tried to connect"))
    options = argparse.Namespace(distributed=False, coordinator=address, processes=2, process_id=0)
    with pytest.raises(jaxbil.ConfigError, match="must be HOST:PORT"), hosts.joined(options):
        pass


@pytest.mark.parametrize("kept", [True, False])
def test_the_command_line_keeps_compilations(kept, tmp_path, monkeypatch):
    updates = {}
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path)
    monkeypatch.setattr(
        type(jax.config), "values", {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": kept}
    )
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    _keep_compilations()
    assert (updates.get("jax_compilation_cache_dir") == str(tmp_path / "compiled")) == kept
