"""Training on two hosts over loopback, against one process."""

import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest
import two_host_training
from numpy.testing import assert_allclose
from processes import assert_same_weights, environment

import jaxbil
from jaxbil.runtime.resources import in_threads

pytestmark = pytest.mark.slow

PATIENCE = 600
COMMAND = ["-m", "jaxbil"]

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
def start_hosts():
    """Takes each host's arguments to Python."""
    started = []

    def start(*hosts, devices=1):
        options = {"env": environment(devices), "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2", "--process-id"]
        for number, arguments in enumerate(hosts):
            started.append(subprocess.Popen([sys.executable, *map(str, arguments), *cluster, str(number)], **options))
        return started[-2:]

    yield start
    for host in started:
        host.kill()


@pytest.fixture
def train_tiny(tiny_config):
    """The arguments that train `tiny_run`, but for `--out`."""
    settings = tiny_config.model_dump(include={"dataset", "seeds", "epochs", "batch_size", "learning_rate", "width"})
    return ["train", "--config", "vision.py", "--config.regimes=none,full", *flags(settings)]


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def finish(hosts):
    """What each printed. All are read at once, since one that fills its pipe would hold up the other."""
    printed = list(in_threads(lambda host: host.communicate(timeout=PATIENCE)[0], hosts, len(hosts)))
    assert [host.returncode for host in hosts] == [0, 0], "\n\n".join(text[-3000:] for text in printed)
    return printed


@pytest.mark.parametrize(
    "disks",
    [pytest.param("shared", marks=pytest.mark.both_stacks), "separate, with the numbers swapped at the restart"],
)
def test_two_hosts_equal_one_also_after_one_is_killed(disks, start_hosts, train_tiny, tiny_run, tmp_path):
    first = [*train_tiny, "--out", tmp_path / "run"]
    second = first if disks == "shared" else [*train_tiny, "--out", tmp_path / "other"]
    # The two also reach each shared program through different Python calls.
    lead, other = start_hosts([*COMMAND, *first], ["-c", DIES, *second])
    printed = other.communicate(timeout=PATIENCE)[0]
    assert other.returncode == -9, printed
    lead.kill()  # as a scheduler would
    lead.wait()

    printed = finish(start_hosts([*COMMAND, *second], [*COMMAND, *first]))
    assert ["Report:" in text for text in printed] == [disks == "shared", disks != "shared"]
    assert not (tmp_path / "other").exists()
    runs = jaxbil.load_runs(tmp_path / "run")
    assert (runs.results["devices"], runs.results["resumed_from_step"]) == (2, 6)
    for seed in (1, 2):
        assert_same_weights(tiny_run, runs, regime="full", seed=seed)


@pytest.mark.parametrize(
    ("flag", "message"), [("epochs=7", "Host 1 has other settings"), ("dataset=gone", "'gone' is neither")]
)
def test_a_host_with_other_settings_or_no_data_stops(start_hosts, train_tiny, flag, message, tmp_path):
    command = [*COMMAND, *train_tiny, "--out", tmp_path / "run"]
    lead, other = start_hosts(command, [*command, f"--config.{flag}"])
    assert message in other.communicate(timeout=PATIENCE)[0]
    assert other.returncode != 0
    assert "jaxbil: error:" in (printed := lead.communicate(timeout=PATIENCE)[0]), printed
    assert not (tmp_path / "run").exists()


def test_stopping_members_split_batches_and_saes_equal_one_process(start_hosts, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    two_host_training.begin(disks[1])  # on one device, and on the disk of process 1
    finish(start_hosts(*([two_host_training.__file__, disk] for disk in disks), devices=2))
    expected = two_host_training.train_all(tmp_path / "alone")
    assert len(set(expected["stopping epochs"])) > 2

    for disk in disks:
        found = pickle.loads((disk / "found.pickle").read_bytes())
        assert found.pop("resumed steps and devices") == [(4, 4), (4, 4)]
        assert found.pop("replacement resumed from") == 4
        assert found.pop("largest message") == two_host_training.PIECE_BYTES
        assert found.pop("messages in the visits before the last") == 0
        for name, value in found.items():
            assert_allclose(value, expected[name], atol=2e-5, rtol=1e-3, err_msg=name)
    # Process 1 stayed the lead of what it had begun, and process 0 led the new run.
    assert [sorted(path.name for path in disk.glob("s*")) for disk in disks] == [["saes"], ["split", "stopping"]]
    assert jaxbil.load_runs(disks[1] / "split").config == {"new": True}

    # What four devices saved half-way, one finishes.
    for name in two_host_training.SWEEPS:
        resumed = two_host_training.train_sweep(name, tmp_path / "begun")
        assert resumed.resumed_from_step == 4
        assert_allclose(two_host_training.weights_of(resumed), expected[f"{name} weights"], atol=2e-5)


def test_a_language_run_splits_its_batches_over_the_hosts(start_hosts, tmp_path):
    settings = {"epochs": 1, "batch_size": 128, "sae_tokens": 4096, "sae_epochs": 1, "ablations": 0, "explore": False}
    command = [*COMMAND, "train", "--config", "language.py:quick", *flags(settings), "--out"]
    finish(start_hosts([*command, tmp_path / "run"], [*command, tmp_path / "other"], devices=2))
    assert not (tmp_path / "other").exists()
    assert jaxbil.load_runs(tmp_path / "run").results["devices"] == 4
    alone = jaxbil.run_experiment(jaxbil.load_config("language.py:quick").replace(**settings), tmp_path / "alone")

    found, expected = (path / "models" / "seed-0" for path in (tmp_path / "run", alone.path))
    tokens = np.arange(8)[None]
    logits = [jaxbil.load_transformer(folder / "transformer")(tokens) for folder in (found, expected)]
    assert_allclose(*logits, atol=1e-3)
    for name in ("sae-in", "sae-out"):
        assert_allclose(
            *(jaxbil.load_sae(folder / name).weights()["decoder"] for folder in (found, expected)), atol=1e-3
        )
