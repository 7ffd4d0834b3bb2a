"""Real processes with several CPU devices, and on several hosts over loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
import pytest
from helpers import FIXTURES
from numpy.testing import assert_allclose
from planted import planted, stories

import jaxbil
from jaxbil.cli import _keep_compilations

ON_THREE_DEVICES = """
import sys
from pathlib import Path
import jax, numpy as np
import jaxbil
from helpers import assert_eigenpairs, random_form
from planted import planted, stories

jaxbil.drawing.Figure.encoded = lambda figure, file_format: b"blank"  # as in conftest.py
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
"""


def environment(devices):
    # A client takes a proxy's address even for loopback.
    direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    return {
        **direct,
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    }


def assert_same_weights(first, second, **where):
    for name, weight in first.model(**where).weights().items():
        assert_allclose(second.model(**where).weights()[name], weight, atol=1e-4)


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


# Ends the process, as kill -9 would, when it starts on its second visit to the device.
DIES = """
import os, sys
from jaxbil.cli import main
from jaxbil.sweep.group import Group
advance = Group.advance
Group.advance = lambda self, *arguments: os.kill(os.getpid(), 9) if self.epochs_done else advance(self, *arguments)
main(sys.argv[1:])
"""


@pytest.fixture
def start_hosts(tiny_config, tmp_path):
    """Takes each host's program and further flags, and trains `tiny_run` on them."""
    settings = tiny_config.model_dump(include={"dataset", "seeds", "epochs", "batch_size", "learning_rate", "width"})
    flags = ["train", "--config", "vision.py", "--out", str(tmp_path / "run"), "--config.regimes=none,full"]
    flags += [f"--config.{key}={value}" for key, value in settings.items()]
    options, started = {"env": environment(1), "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, []

    def start(*hosts):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2", "--process-id"]
        for number, (option, program, *more) in enumerate(hosts):
            started.append(
                subprocess.Popen([sys.executable, option, program, *flags, *more, *cluster, str(number)], **options)
            )
        return started[-2:]

    yield start
    for host in started:
        host.kill()


def test_two_hosts_equal_one_also_after_one_is_killed(start_hosts, tiny_run, tmp_path):
    lead, other = start_hosts(["-m", "jaxbil"], ["-c", DIES])
    assert other.wait(120) == -9, other.stdout.read()
    lead.kill()  # as a scheduler would
    lead.wait()
    hosts = start_hosts(["-m", "jaxbil"], ["-m", "jaxbil"])
    printed = [host.communicate(timeout=120)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], printed
    assert ["Report:" in text for text in printed] == [True, False]
    runs = jaxbil.load_runs(tmp_path / "run")
    assert (runs.results["devices"], runs.results["resumed_from_step"]) == (2, 6)
    for seed in (1, 2):
        assert_same_weights(tiny_run, runs, regime="full", seed=seed)


@pytest.mark.parametrize(
    ("flag", "message"), [("epochs=7", "Host 1 has other settings"), ("dataset=gone", "'gone' is neither")]
)
def test_a_host_with_other_settings_or_no_data_stops(start_hosts, flag, message, tmp_path):
    _, other = start_hosts(["-m", "jaxbil"], ["-m", "jaxbil", f"--config.{flag}"])
    assert message in other.communicate(timeout=120)[0]
    assert other.returncode != 0
    assert not (tmp_path / "run").exists()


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
