"""`jaxbil convert`."""

import argparse
from pathlib import Path
from typing import Any

from jaxbil.cli import checkpoints


def add_to(commands: Any) -> None:
    about = "store a PyTorch transformer, SAE or classifier in jaxbil's format"
    parser = commands.add_parser("convert", help=about, description=f"S{about[1:]}.", allow_abbrev=False)
    parser.add_argument("source", metavar="SRC", help="a file, a folder or a Hub repo")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder")
    checkpoints.add_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from jaxbil.checkpoints import save_model
    from jaxbil.storage.files import refuse_occupied

    refuse_occupied(options.destination)  # before a long download
    kind = checkpoints.kind_of(options.source, options)
    save_model(checkpoints.load(options.source, kind, options), options.destination)
    print(f"Wrote {options.destination} ({kind}).")
