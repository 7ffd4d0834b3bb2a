"""benchmarks/all.py, on stand-ins for the scripts, which need PyTorch."""

import importlib.util
import shutil
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = {
    "measure": "results.report('Hardware: an abacus.')",
    "boolean": "results.report(results.row('boolean.py', 'before the fault', sys.argv[1])); sys.exit(3)",
    "sweep": "results.report(results.row('sweep.py', 'after the fault', '2x'))",
    "eigen": "time.sleep(600)",
}


@pytest.fixture
def runner(tmp_path, monkeypatch):
    shutil.copy(BENCHMARKS / "results.py", tmp_path)
    for name, code in SCRIPTS.items():
        (tmp_path / f"{name}.py").write_text(f"import results, sys, time; {code}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    spec = importlib.util.spec_from_file_location("all", BENCHMARKS / "all.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.HERE = tmp_path
    return module


def test_the_limits_add_up_to_under_eight_minutes(runner):
    assert runner.HARDWARE_SECONDS + sum(runner.QUICK_SECONDS.values()) <= 8 * 60 - 10


def test_a_quick_run_starts_with_the_headline_figures(runner):
    order = runner.parse(["--quick"]).only
    assert order[:3] == ["grid", "eigen", "attribution"]
    assert set(order) <= set(runner.NAMES)


def test_a_failed_script_is_named_and_the_others_rows_are_kept(runner):
    with pytest.raises(SystemExit, match="boolean.py failed with status 3"):
        runner.main(["--quick", "--only", "boolean", "sweep"])
    (path,) = Path("runs").glob("benchmarks-*.md")
    hardware, table, _ = path.read_text().split("\n\n")
    assert hardware == "Hardware: an abacus."
    assert [row.split(" | ")[1:3] for row in table.splitlines()[2:]] == [
        ["before the fault", "--quick"],
        ["**The script failed with status 3.** Rows are missing", ""],
        ["after the fault", "2x"],
    ]


def test_a_script_is_stopped_at_its_deadline(runner):
    runner.HARDWARE_SECONDS = runner.QUICK_SECONDS["eigen"] = 0.2
    with pytest.raises(SystemExit, match="eigen.py was stopped"):
        runner.main(["--quick", "--only", "eigen", "--out", "table.md"])
    assert "| `eigen.py` | **The script was stopped" in Path("table.md").read_text()


def test_earlier_results_are_not_overwritten(runner, capsys):
    Path("table.md").write_text("earlier")
    with pytest.raises(SystemExit):
        runner.main(["--out", "table.md"])
    assert "Give --out the name of a new file" in capsys.readouterr().err
    assert Path("table.md").read_text() == "earlier"
