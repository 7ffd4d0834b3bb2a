"""A run's views: its page, figures and CSV files. All come from the stored numbers, and jaxbil never reads them."""

import os
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from jaxbil.errors import StorageError
from jaxbil.storage.files import write_together
from jaxbil.storage.folder import RunFolder
from jaxbil.study.registry import page_module
from jaxbil.study.runs import Runs, load_runs


def summary(runs: Runs) -> pd.DataFrame:
    """The run's main figures as a small table of text."""
    return _page_module(runs).summary(runs)


def paragraphs(runs: Runs) -> list[str]:
    """Those that follow the summary, from the studies that have any."""
    module = _page_module(runs)
    return module.paragraphs(runs) if hasattr(module, "paragraphs") else []


def next_command(runs: Runs) -> str | None:
    """The command that goes on from this run, if its study has one."""
    module = _page_module(runs)
    return module.next_command(runs) if hasattr(module, "next_command") else None


def rebuild_report(path: str | os.PathLike[str], figure_formats: Collection[str] = ()) -> Runs:
    """Write the views again."""
    folder = RunFolder(path)
    folder.read_config()  # refuses what is no run, before the lock would create a folder
    with folder.locked():
        runs = load_runs(path)
        write_views(runs, figure_formats)
    return runs


def write_views(runs: Runs, figure_formats: Collection[str] = ()) -> None:
    """The caller holds the folder's lock. Figures are written as PNG, and in every format ever asked for."""
    from jaxbil.report.html import render  # loads matplotlib, which a finished run does not need

    folder = RunFolder(runs.path)
    earlier = folder.views()
    formats = {*figure_formats, *folder.figure_formats()}
    page = _page_module(runs).make_page(runs)
    rendered = render(page, formats)
    files: dict[Path, bytes | str] = {folder.figures / name: content for name, content in rendered.figures.items()}
    files.update({folder.explorer / name: content for name, content in rendered.packs.items()})
    tables = {folder.table: runs.table, **{folder.path / name: table for name, table in page.csv_files.items()}}
    files.update({path: _csv_text(table) for path, table in tables.items()})
    files[folder.report] = rendered.html

    if foreign := folder.foreign(files):
        raise StorageError(f"jaxbil did not write {foreign[0]}, and the report would replace it. Move or rename it.")
    folder.list_views([*earlier, *files])  # first, so that an interruption leaves no file unlisted
    write_together(files, outdated=set(earlier) - set(files))
    folder.list_views(files)


def _csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return table.map(as_text).rename(columns=as_text).to_csv(index=False)


def _page_module(runs: Runs) -> ModuleType:
    return page_module(runs.results["experiment"])
