import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import FIXTURES, contents, reference_matrices, write_images
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import jaxbil
from jaxbil.classifiers.datasets.catalog import IDX_FILES
from jaxbil.cli import main


@pytest.fixture
def flags(tiny_config):
    """The command line that makes `tiny_run`."""
    values = [
        "regimes=none,full",
        "seeds=(1,2)",
        "epochs=6",
        "batch_size=16",
        "learning_rate=0.02",
        "width=8",
    ]
    return ["train", "--config", "vision.py", "--config.dataset", tiny_config.dataset] + [
        f"--config.{v}" for v in values
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.epoch=3", "Did you mean 'epochs'"),
        ("--config.epochs=many", "'epochs' should be a valid integer; got 'many'"),
        ("--config.epochs", "needs a value"),
        ("--epochs=3", "--config.KEY=VALUE"),
        ("--config.batch_size=97", "batch_size is 97, but there are only 96"),
        (f"--config.width={10**30}", "is too large"),
        (f"--config.width={10**12}", "Lower width"),
        ("--config.dataset=2024", "'2024' is neither"),
        ("--config.dataset=cut", f"{IDX_FILES[0]} is truncated"),
    ],
)
def test_a_mistake_exits_with_2_before_anything_is_written(flags, flag, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "cut")
    path = tmp_path / "cut" / IDX_FILES[0]
    path.write_bytes(path.read_bytes()[:500])
    assert main([*flags, flag]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_finished_run_is_left_alone(flags, tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    out = shutil.copytree(tiny_run.path, tmp_path / "runs" / "vision")
    before = contents(out)
    assert main(flags) == 0
    assert "already finished" in capsys.readouterr().err
    assert main([*flags, "--config.epochs=7"]) == 2
    assert "epochs is 6 there and 7 here" in capsys.readouterr().err
    assert contents(out) == before
    (out / "report.html").unlink()
    assert main([*flags, f"--config.dataset={flags[4]}/"]) == 0
    assert contents(out).keys() == before.keys()
    numbers = {path: content for path, content in before.items() if path.suffix not in (".png", ".html")}
    assert numbers.items() <= contents(out).items()

    stale = jaxbil.load_runs(out)
    assert main([*flags, "--config.regimes=full", "--overwrite", "--memory-budget=1GiB"]) == 0
    for read in (lambda: stale.model(regime="none", seed=1), lambda: stale.analysis):
        with pytest.raises(jaxbil.StorageError, match="was replaced"):
            read()
    assert jaxbil.load_runs(out).table.regime.tolist() == ["full", "full"]
    assert not list(out.glob("figures/*none*"))


@pytest.mark.slow
def test_changed_data_is_another_run(tiny_config, tiny_run, tmp_path):
    out = shutil.copytree(tiny_run.path, tmp_path / "out")
    write_images(tmp_path / "other", seed=1)
    with pytest.raises(jaxbil.StorageError, match="data_fingerprint"):
        jaxbil.run_experiment(tiny_config.replace(dataset=tmp_path / "other"), out)


@pytest.mark.draws
@pytest.mark.slow
def test_report_needs_only_the_saved_numbers(tiny_run, tmp_path, capsys):
    out = shutil.copytree(
        tiny_run.path, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint", "figures", "*.html")
    )
    assert main(["report", str(out)]) == 0
    assert (out / "report.html").read_bytes() == (tiny_run.path / "report.html").read_bytes()
    assert (out / "figures" / "spectra.png").exists()
    (out / "results.json").unlink()
    assert main(["report", str(out)]) == main(["report", str(tmp_path / "nowhere")]) == 2
    assert "has not finished" in capsys.readouterr().err


@pytest.mark.slow
def test_after_kill_9_the_same_command_ends_with_the_same_weights(flags, tmp_path, capsys):
    flags = [*flags, "--config.epochs=1500", "--config.regimes=full", "--out"]
    out = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, "-m", "jaxbil.train", *flags[1:], str(out)])
    try:
        deadline = time.monotonic() + 120
        while not list(out.glob("checkpoint/*")):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        assert main([*flags, str(out)]) == 2
        assert "Another process is writing" in capsys.readouterr().err
    finally:
        process.kill()
        process.wait()

    assert main([*flags, str(out)]) == main([*flags, str(tmp_path / "whole")]) == 0
    resumed, whole = jaxbil.load_runs(out), jaxbil.load_runs(tmp_path / "whole")
    assert 0 < resumed.results["resumed_from_step"] < resumed.results["steps"]
    for seed in (1, 2):
        for name, weight in whole.model(seed=seed).weights().items():
            assert resumed.model(seed=seed).weights()[name].tolist() == weight.tolist()


@pytest.mark.draws
def test_figures_for_papers_keep_their_text(tmp_path):
    out = shutil.copytree(FIXTURES / "format-1" / "runs" / "sizes", tmp_path / "out")
    assert main(["report", "--figures", "svg", str(out), "--figures", "pdf"]) == 0
    stems = [{path.stem for path in out.glob(f"figures/*.{suffix}")} for suffix in ("png", "svg", "pdf")]
    assert stems == [{"sizes"}] * 3
    texts = ElementTree.parse(out / "figures" / "sizes.svg").iterfind(".//{*}text")
    assert "Eigenvectors kept per class" in [text.text for text in texts]
    pdf = (out / "figures" / "sizes.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf  # TrueType, which editors and publishers accept


EXTRAS = {"torch", "tensorflow", "transformers", "matplotlib"}
STORAGE = {"orbax", "flax", "pydantic"}


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("import jaxbil.cli", {"numpy", "jax", "pandas", *STORAGE, *EXTRAS}),
        ("from jaxbil import Interaction, decompose", {"pandas", *STORAGE, *EXTRAS}),
        ("from jaxbil import load_runs", {*STORAGE, *EXTRAS}),
        ("from jaxbil import *", {"orbax", *EXTRAS} - {"matplotlib"}),
    ],
)
def test_an_import_loads_only_what_it_uses(code, unused):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert unused & set(loaded.split()) == set()


@pytest.mark.slow
def test_export_writes_a_runs_model_and_its_spectrum(tiny_run, tmp_path, capsys):
    command = ["export", str(tiny_run.path), "--where", "regime=full", "seed=2", "noise=.5"]
    model, spectrum = (str(tmp_path / name) for name in ("model.safetensors", "spectrum.safetensors"))
    assert main([*command[:2], model, *command[2:]]) == 0
    weights = tiny_run.weights(regime="full", seed=2)
    assert {name: array.tolist() for name, array in load_file(model).items()} == {
        name: array.tolist() for name, array in weights.items()
    }
    assert main(["export", model, spectrum, "--spectrum", "--rank", "2"]) == 0
    values = np.linalg.eigvalsh(reference_matrices(tiny_run.model(regime="full", seed=2).interaction()))
    assert_allclose(np.abs(load_file(spectrum)["values"]), np.sort(np.abs(values))[:, :-3:-1], rtol=1e-3)

    for flags, message in (([model], "already exists"), ([str(tmp_path / "new")], "Narrow it down by regime, seed")):
        assert main([*command[:2], *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_tables_columns_and_encoding_are_config_keys(tmp_path, capsys):
    rows = [f"{number},{number % 7},{number % 5},{'да' if number % 2 else 'нет'}" for number in range(40)]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["2020,weight (kg),x,label", *rows]), encoding="cp1251")
    assert main(["info", str(table), "--drop-columns", "2020", "--encoding", "cp1251"]) == 0
    assert "['weight (kg)', 'x']" in capsys.readouterr().out
    settings = ["regimes=none", "seeds=1", "epochs=1", "batch_size=8", "width=2", "encoding=cp1251", f"dataset={table}"]
    flags = [f"--config.{setting}" for setting in (*settings, "drop_columns=2020,weight (kg)")]
    assert main(["train", "--config", "vision.py", *flags, "--out", str(tmp_path / "run")]) == 0
    data = jaxbil.load_runs(tmp_path / "run").results["data"]
    assert (data["features"], data["classes"]) == (["x"], ["да", "нет"])


def test_info_counts_the_documents_of_a_text(tmp_path, capsys):
    (tmp_path / "stories.txt").write_text("one\nstill one\n<|endoftext|>\ntwo\n")
    for path in (tmp_path, tmp_path / "stories.txt"):
        assert main(["info", str(path)]) == 0
        assert ["documents", "2"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("path", "flags"),
    [
        ("stories.txt", ["--label", "kind"]),
        ("stories.txt", ["--residual"]),
        ("table.csv", ["--text", "Once"]),
        (FIXTURES / "saes" / "gemma-scope", ["--text", "Once"]),
        (FIXTURES / "saes" / "gemma-scope", ["--residual"]),
        (FIXTURES / "torch" / "classifier.pt", ["--label", "kind"]),
        (FIXTURES / "format-2" / "runs" / "deep", ["--encoding", "cp1251"]),
    ],
)
def test_info_refuses_a_flag_that_it_would_ignore(tmp_path, capsys, path, flags):
    (tmp_path / "stories.txt").write_text("one\n")
    (tmp_path / "table.csv").write_text("a,label\n")
    assert main(["info", str(tmp_path / path), *flags]) == 2
    assert f"{flags[0]} does not apply" in capsys.readouterr().err
