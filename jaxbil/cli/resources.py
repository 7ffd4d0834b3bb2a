"""The options with which a language model's analysis is given its memory and its hosts."""

import argparse

from jaxbil.cli import hosts
from jaxbil.cli.train import _size


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory-budget",
        type=_size,
        metavar="SIZE",
        help="the most to use of each device, such as 12GB; a large model is split over the devices",
    )
    hosts.add_options(parser)
