"""Running a study from a command's options, and printing what it found."""

import argparse
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxbil
from jaxbil.cli import hosts

if TYPE_CHECKING:
    from jaxbil import Runs

_LINE_WIDTH = 100


def add_figures_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--figures",
        choices=("png", "pdf", "svg"),
        action="append",
        default=[],
        help="also write the figures in this format, with text that stays text; may be repeated",
    )


def run_and_summarise(config_class: Any, options: argparse.Namespace) -> None:
    """For a command whose options are the keys of that config."""
    keys = config_class.model_fields
    given = {key: value for key, value in vars(options).items() if key in keys and value is not None}
    with hosts.joined(options):
        config = config_class(**given)
        config.refuse_idle_keys(given)
        runs = jaxbil.run_experiment(
            config, options.out, overwrite=options.overwrite, memory_budget=options.memory_budget
        )
        if runs is not None:  # only the lead host has them
            print_summary(runs, options.out)


def print_summary(runs: "Runs", out: Path | None = None) -> None:
    """The run's main figures, and with `out` where its page is."""
    from jaxbil.study.views import paragraphs, summary

    print(f"\n{summary(runs).to_string(index=False)}")
    for paragraph in paragraphs(runs):
        print(f"\n{textwrap.fill(paragraph, _LINE_WIDTH)}")
    if out is not None:
        print(f"\nReport: {out / 'report.html'}")
