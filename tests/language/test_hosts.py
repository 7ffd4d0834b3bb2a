"""Language models on several devices, and their analyses on two hosts over loopback, against one plain process."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from families import CASES, TINY, expected_of
from numpy.testing import assert_allclose, assert_array_equal
from planted import make_sae, planted, saved_config
from processes import call_on_devices, environment
from quadratic_reference import CONTEXT, random_texts, with_tokenizer

import jaxbil
from jaxbil.cli import main
from jaxbil.runtime.devices import is_split, mesh_of_rows

pytestmark = pytest.mark.slow

BLANK_FIGURES = (
    'import jaxbil.report.drawing; jaxbil.report.drawing.Figure.encoded = lambda *_: b"blank"'  # as in conftest.py
)

# Everything is cut small, so that a tiny run has many blocks and batches, and thins its sample often.
SMALL = """
import dataclasses, os, sys
from jaxbil.cli import main
from jaxbil.language.circuits import eigenpairs, profiles, sample, site
from jaxbil.language.circuits.tally import Tally
from jaxbil.language.quadratic import fitting, regression
from jaxbil.runtime import backends
backends.CPU = dataclasses.replace(backends.CPU, batch_tokens=256)
site.BATCH_TOKENS, sample._MOST_TOKENS, eigenpairs._BLOCK, profiles._BLOCK, fitting._SAVE_SECONDS = 64, 200, 5, 7, 0

def watch(owner, name):
    function = getattr(owner, name)
    def watched(*arguments):
        calls.append(name)
        if os.environ.get("DIE_AT") == f"{name} {calls.count(name)}":
            os.kill(os.getpid(), 9)
        return function(*arguments)
    setattr(owner, name, watched)

calls = []
for owner, name in ((Tally, "add"), (eigenpairs, "_decomposed"), (regression, "add_tokens")):
    watch(owner, name)
status = main(sys.argv[1:])
print("calls:", *calls)
sys.exit(status)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a command on hosts that each work in a folder of their own, so that they share no run folder."""
    started = []

    def start_hosts(name, command, hosts=2, devices=1, last_dies_at=""):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", hosts, "--process-id"]
        for number in range(hosts):
            folder = tmp_path / f"{name}-{number}"
            folder.mkdir(exist_ok=True)
            arguments = [*command, "--out", "run", *([*cluster, number] if hosts > 1 else [])]
            process = subprocess.Popen(
                [sys.executable, "-c", BLANK_FIGURES + SMALL, *map(str, arguments)],
                cwd=folder,
                env={**environment(devices), "DIE_AT": last_dies_at if number == hosts - 1 else ""},
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            started.append(process)
        return started[-hosts:]

    yield start_hosts
    for process in started:
        process.kill()


def finished(hosts, lead=0):
    """The calls that each host made."""
    printed = [host.communicate(timeout=300)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0] * len(hosts), "\n".join(printed)
    assert ["Report:" in text for text in printed] == [number == lead for number in range(len(hosts))]
    return [text.partition("calls:")[2].splitlines()[0].split() for text in printed]


def killed(hosts):
    assert hosts[-1].wait(300) == -9, hosts[-1].stdout.read()
    hosts[0].kill()  # as a scheduler would
    hosts[0].wait()


def assert_shared(calls, alone, name):
    counts = [own.count(name) for own in calls]
    assert min(counts) > 0
    assert sum(counts) == alone.count(name)


def assert_same_arrays(run, other, tolerance, names=None):
    first, second = (np.load(path / "run" / "analysis.npz") for path in (run, other))
    assert first.files == second.files
    for name in names or first.files:
        if first[name].dtype.kind == "f":
            assert_allclose(second[name], first[name], rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert_array_equal(second[name], first[name], err_msg=name)


@pytest.fixture
def ordinary(tmp_path):
    """A model whose MLPs need a fit, and its text."""
    (tmp_path / "text.txt").write_text("\n".join(random_texts(300)))
    return [with_tokenizer("llama", tmp_path / "lm"), "--text", tmp_path / "text.txt", "--context", CONTEXT]


def test_two_hosts_find_the_circuits_of_one_and_resume_on_any_number(start, tmp_path):
    config = saved_config(tmp_path)
    command = ["circuits", config.model, "--layer", 0, "--sae-out", config.sae_out, "--sae-in", config.sae_in]
    command += ["--text", config.dataset, "--ranks", 4, "--leading", 1, "--ablations", 0]
    [alone] = finished(start("one", command, hosts=1))
    calls = finished(start("two", command))
    assert_shared(calls, alone, "add")
    assert all("_decomposed" in own for own in calls)
    assert not any((tmp_path / "two-1").iterdir())
    assert_same_arrays(tmp_path / "one-0", tmp_path / "two-0", 1e-3)
    assert jaxbil.load_runs(tmp_path / "two-0" / "run").results["devices"] == 2

    killed(start("killed", command, last_dies_at="add 2"))
    shutil.copytree(tmp_path / "killed-0", tmp_path / "fewer-0")
    shutil.move(tmp_path / "killed-0" / "run", tmp_path / "killed-1")  # so the second host leads
    for name, hosts, lead in (("killed", 2, 1), ("fewer", 1, 0)):
        calls = finished(start(name, command, hosts), lead)
        assert not any("_decomposed" in own for own in calls)
        assert sum(own.count("add") for own in calls) == alone.count("add") - 2
        assert_same_arrays(tmp_path / "one-0", tmp_path / f"{name}-{lead}", 1e-3)


def test_two_hosts_make_the_fit_of_one_and_explain_tokens_with_the_leads(start, ordinary, tmp_path):
    [alone] = finished(start("one", ["quadratic", *ordinary], hosts=1))
    killed(start("two", ["quadratic", *ordinary], last_dies_at="add_tokens 3"))
    calls = finished(start("two", ["quadratic", *ordinary]))
    assert_shared(calls, alone[4:], "add_tokens")  # two batches of two layers were saved
    assert not any((tmp_path / "two-1").iterdir())
    assert_same_arrays(tmp_path / "one-0", tmp_path / "two-0", 1e-3)
    fits = [jaxbil.load_quadratic(tmp_path / name / "run", 1).form for name in ("one-0", "two-0")]
    jax.tree.map(lambda first, second: assert_allclose(second, first, atol=1e-3), *fits)

    (tmp_path / "text.txt").write_text("\n".join(random_texts(60, seed=1)))
    command = ["circuits", *ordinary, "--layer", 1, "--fit", "fit", "--tokens", "c", "d", "e", "--ranks", 4]
    for name, hosts in (("alone", 1), ("together", 2)):
        shutil.copytree(tmp_path / "one-0" / "run", tmp_path / f"{name}-0" / "fit")
        assert all("add" in own for own in finished(start(name, [*command, "--ablations", 0], hosts)))
    assert_same_arrays(tmp_path / "alone-0", tmp_path / "together-0", 1e-3)


def test_two_hosts_train_the_saes_that_they_analyse(start, ordinary, tmp_path):
    command = ["circuits", *ordinary, "--layer", 0, "--train-saes", "--sae-k", 4, "--sae-batch-size", 64]
    command += ["--sae-expansion", 2, "--ranks", 2, "--leading", 1, "--ablations", 0, "--no-explore"]
    finished(start("one", command, hosts=1))
    finished(start("two", command))
    assert not any((tmp_path / "two-1").iterdir())
    one, two = (jaxbil.load_runs(tmp_path / name / "run").table for name in ("one-0", "two-0"))
    pd.testing.assert_frame_equal(two, one, atol=1e-2)


def test_an_error_of_the_lead_stops_both_hosts_with_its_message(start, ordinary, tmp_path):
    for host in start("two", ["circuits", *ordinary, "--layer", 1, "--fit", "gone", "--tokens", "c"]):
        assert "gone holds no finished fit" in host.communicate(timeout=300)[0]
        assert host.returncode != 0
    assert not (tmp_path / "two-0" / "run").exists()


def split_models():
    for case in CASES:
        lm = jaxbil.load_transformer(TINY / case, shard=True)
        assert all(is_split(array) for array in lm.weights().values() if array.ndim == 2), case
        tokens, expected = expected_of(case)
        for rows in (1, 2):
            assert_allclose(lm(tokens.repeat(rows, 0)), expected["logits"].repeat(rows, 0), atol=1e-4, err_msg=case)

    bilinear, sae, *_ = planted(Path("tokenizer"))
    jaxbil.export_model(bilinear, "bilinear")
    jaxbil.save_model(sae, "sae")
    tokens = np.arange(20).reshape(2, 10)

    def results(shard):
        lm = jaxbil.load_transformer(with_tokenizer("gemma3", Path("gemma3")), shard=shard)
        bilinear = jaxbil.load_transformer("bilinear", shard=shard)
        sae = jaxbil.load_sae("sae", shard=shard)
        edited = jaxbil.Circuits(bilinear, 0, sae).edited(7)
        assert is_split(edited.weights()["transformer.h.0.mlp.w.weight"]) == shard
        return lm.generate("a b c", 8, seed=1), [
            lm.activations(tokens, "mlp-hidden", 1, mask=tokens > 2),
            lm.with_edit("mlp-out", 0, lambda value, earlier: value * earlier["mlp-in"])(tokens),
            jax.jit(lambda lm: lm.loss(tokens))(lm),
            bilinear.interaction(0).matrices(),
            edited(tokens),
            sae(bilinear.activations(tokens, "mlp-out", 0)),
        ]

    (text, arrays), (split_text, split_arrays) = results(False), results(True)
    assert split_text == text
    for array, split_array in zip(arrays, split_arrays, strict=True):
        assert_allclose(split_array, array, atol=1e-3)


def test_every_family_and_method_works_on_split_weights(tmp_path):
    call_on_devices(2, split_models, tmp_path)


def split_run():
    """With devices so small that the model and both SAEs are split without being asked."""
    from jaxbil.language.circuits import study
    from jaxbil.language.model import loading
    from jaxbil.language.saes import sae

    exec(BLANK_FIGURES)
    loading.resolve_budget = sae.resolve_budget = lambda budget: 2000
    describe_layer = study.describe_layer

    def checked(measured, *rest):
        site = measured.evidence.site
        for weights in (site.forward.parts.weights, *(one.on_devices.weights() for one in site.dictionaries)):
            assert all(is_split(array) for array in weights.values() if array.ndim == 2)
        reading = site.read(next(site.batches(["a b c"])))
        assert all(mesh_of_rows(value) is not None for value in reading.values())
        return describe_layer(measured, *rest)

    study.describe_layer = checked
    assert main([*Path("command").read_text().splitlines(), "--out", "split/run"]) == 0


def test_a_run_on_a_split_model_and_split_saes_equals_one_on_one_device(ordinary, tmp_path):
    rng = np.random.default_rng(0)
    command = ["circuits", *ordinary, "--layer", 0, "--ranks", 4, "--leading", 1, "--ablations", 1]
    for side in ("in", "out"):
        rows = rng.standard_normal((32, 12), np.float32)
        jaxbil.save_model(make_sae(rows, rows / 12, f"mlp-{side}"), tmp_path / side)
        command += [f"--sae-{side}", tmp_path / side]
    (tmp_path / "command").write_text("\n".join(map(str, command)))
    call_on_devices(4, split_run, tmp_path)
    assert main([*map(str, command), "--out", str(tmp_path / "one" / "run")]) == 0
    one, split = (jaxbil.load_runs(tmp_path / name / "run") for name in ("one", "split"))
    pd.testing.assert_frame_equal(split.table, one.table, atol=2e-3)
    pd.testing.assert_frame_equal(split.tables["features"], one.tables["features"], atol=5e-3)
    pd.testing.assert_frame_equal(split.tables["ablations"], one.tables["ablations"], atol=5e-3)
    names = ["contexts_out_values", "contexts_in_values", "profiles_logits_values", "profiles_windows"]
    assert_same_arrays(tmp_path / "one", tmp_path / "split", 1e-3, names)
