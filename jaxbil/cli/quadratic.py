"""`jaxbil quadratic`."""

import argparse
from pathlib import Path
from typing import Any

import jaxbil
from jaxbil.cli import hosts
from jaxbil.cli.running import add_precision_option, add_reading_options, run_and_summarise


def add_to(commands: Any) -> None:
    about = "fit a language model's MLPs as quadratic forms, and measure how exact they are"
    description = f"F{about[1:]}. Repeat the command to resume, to add layers, or to try the fits on another text."
    parser = commands.add_parser("quadratic", help=about, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a Hub repo as owner/name or owner/name@revision")
    add("--text", dest="dataset", required=True, metavar="TEXT", help="the text to fit on, such as tinystories")
    add("--layers", type=int, nargs="+", action="extend", metavar="N", help="counted from 0 (default: all)")
    add("--out", type=Path, metavar="DIR", default=Path("runs/quadratic"), help="the run folder (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the folder's run, once the new one has finished")
    add("--other-text", metavar="TEXT", help="also measure the fits on this text")
    add("--fit-tokens", type=int, metavar="N", help="tokens to fit on (default: 32 for each input and hidden unit)")
    add("--kl-tokens", type=int, metavar="N", help="tokens for the KL divergence and the loss (default: 2048)")
    add("--context", type=int, metavar="N", help="tokens to read of each document (default: 512)")
    add_precision_option(parser)
    add_reading_options(parser)
    hosts.add_resource_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    run_and_summarise(jaxbil.QuadraticConfig, options)
