"""`jaxbil report`."""

import argparse
from pathlib import Path
from typing import Any

from jaxbil.experiments.run import rebuild_report


def add_to(commands: Any) -> None:
    about = "rebuild a run's figures and page from its saved numbers"
    parser = commands.add_parser("report", help=about, description=about.capitalize() + ".")
    parser.add_argument("folder", type=Path, metavar="DIR", help="a finished run folder")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    rebuild_report(options.folder)
    print(f"Report: {options.folder / 'report.html'}")
