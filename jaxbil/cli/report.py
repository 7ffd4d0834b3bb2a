"""`jaxbil report`."""

import argparse
from pathlib import Path
from typing import Any

from jaxbil.errors import InputError
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.run import rebuild_report, run_experiment, summary


def add_to(commands: Any) -> None:
    about = "rebuild a run's figures and page from its saved numbers, or report on a classifier's checkpoint"
    parser = commands.add_parser("report", help=about, description=about.capitalize() + ".", allow_abbrev=False)
    parser.add_argument("path", type=Path, metavar="PATH", help="a finished run folder, or a checkpoint")
    group = parser.add_argument_group("for a checkpoint")
    group.add_argument("--dataset", help="the data set that it was trained on")
    group.add_argument("--residual", action="store_true", help="the model has a residual connection")
    group.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: runs/NAME)")
    group.add_argument("--overwrite", action="store_true", help="replace the run that is in the folder")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = options.path
    if options.dataset is not None:
        out = options.out or Path("runs", options.path.stem)
        config = ClassifierConfig(checkpoint=options.path, dataset=options.dataset, residual=options.residual)
        print(summary(run_experiment(config, out, overwrite=options.overwrite)).to_string(index=False))
    elif options.path.is_file() or options.residual or options.out or options.overwrite:
        raise InputError("A run folder takes no options, and a checkpoint needs its data set, as in --dataset mnist.")
    else:
        rebuild_report(out)
    print(f"Report: {out / 'report.html'}")
