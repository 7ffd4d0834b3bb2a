"""The options that give a long command its memory and its hosts."""

import argparse
import re

from jaxbil.cli import hosts

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

_ANALYSIS_BUDGET = "the most to use of each device, such as 12GB; a large model is split over the devices"


def add_options(parser: argparse.ArgumentParser, budget_help: str = _ANALYSIS_BUDGET) -> None:
    parser.add_argument("--memory-budget", type=_size, metavar="SIZE", help=budget_help)
    hosts.add_options(parser)


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([kmgt]i?|)b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write bytes, or a size such as 500MB or 2GiB.")
    return float(match[1]) * _UNITS[match[2]]
