"""Running a study from a command's options, and printing what it found."""

import argparse
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxbil
from jaxbil.cli import hosts

if TYPE_CHECKING:
    from jaxbil import Runs

FIELD_HELP = "the key or column to read (default: text, messages, input_ids or tokens, or the only one)"

_LINE_WIDTH = 100
_TEXT_HELP = (
    "A TEXT is a .txt, .jsonl, .json, .csv, .tsv, .parquet or .arrow file, or a folder of them. It may also be "
    "tinystories, or a Hub data set as owner/name[/config]. Such a name means the first 20,000 documents of the split "
    "train, unless it ends in another split or count, as in tinystories:validation:500."
)


def add_figures_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--figures",
        choices=("png", "pdf", "svg"),
        action="append",
        default=[],
        help="also write the figures in this format, with text that stays text; may be repeated",
    )


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mixed-precision",
        action="store_true",
        help="multiply by the model's matrices in bfloat16, on a device that can; it is less exact",
    )


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """For the commands that run a language model on text."""
    add = parser.add_argument_group("how text is read", _TEXT_HELP).add_argument
    add("--text-field", metavar="NAME", help=FIELD_HELP)
    add("--turns", choices=("assistant", "all"), help="the turns of a chat that count (default: assistant)")
    add("--encoding", metavar="NAME", help="of the files, if they are not UTF-8, such as cp1251")
    add("--tokenizer", metavar="NAME", help="a folder or a Hub repo, for a model that has no tokenizer.json")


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
    from jaxbil.study.views import next_command, paragraphs, summary

    print(f"\n{summary(runs).to_string(index=False)}")
    for paragraph in paragraphs(runs):
        print(f"\n{textwrap.fill(paragraph, _LINE_WIDTH)}")
    if out is not None:
        if command := next_command(runs):
            print(f"\nNext: {command}")
        print(f"\nReport: {out / 'report.html'}")
