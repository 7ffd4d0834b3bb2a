import gzip
import re
import shutil
from pathlib import Path

import pytest
from helpers import shared_data

import jaxbil
from jaxbil import boolean, plots, sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REAL = [pytest.mark.real_models, pytest.mark.real_data]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=REAL if "stories.jsonl" in code else ())
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code, quick_run, request, tmp_path, monkeypatch):
    if "runs/language-quick" in code:  # a finished run opens at once
        shutil.copytree(request.getfixturevalue("language_run").path, tmp_path / "runs" / "language-quick")
    if "stories.jsonl" in code:
        stories = gzip.decompress((shared_data("tinystories") / "valid.jsonl.gz").read_bytes()).splitlines(True)
        (tmp_path / "stories.jsonl").write_bytes(b"".join(stories[:40]))
        (tmp_path / "other-stories.jsonl").write_bytes(b"".join(stories[40:42]))
    shutil.copytree(quick_run.path, tmp_path / "runs" / "vision-quick")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    names.get("get_config", lambda: None)()


def test_links_lead_to_files():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reference.md").read_text()))
    assert {name for module in (jaxbil, boolean, plots, sweep) for name in module.__all__} <= listed
