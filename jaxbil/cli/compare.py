"""`jaxbil compare`."""

import argparse
from pathlib import Path
from typing import Any

from jaxbil.cli.running import add_figures_option
from jaxbil.errors import InputError


def add_to(commands: Any) -> None:
    about = "set circuit runs side by side: models, SAE checkpoints or corpora"
    parser = commands.add_parser("compare", help=about, description=f"S{about[1:]}.", allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a finished run of `jaxbil circuits` or language.py")
    parser.add_argument(
        "--features", type=int, nargs="+", action="extend", default=[], metavar="F", help="also compare these features"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for a page with figures")
    add_figures_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from jaxbil.language.circuits.pages.compare import comparison_page, comparison_tables, named_runs
    from jaxbil.report.html import write_report
    from jaxbil.storage.files import refuse_occupied, write_new

    if options.figures and options.out is None:
        raise InputError("--figures needs a folder to write them in. Give one with --out.")
    if options.out is not None:
        refuse_occupied(options.out)
    runs = named_runs(options.runs)
    print("\n\n".join(table.to_string(index=False) for table in comparison_tables(runs, options.features)))
    if options.out is not None:
        page = comparison_page(runs, options.features)
        write_new(options.out, lambda new: write_report(page, new / "report.html", new / "figures", options.figures))
        print(f"\nReport: {options.out / 'report.html'}")
