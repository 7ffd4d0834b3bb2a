"""`jaxbil circuits`."""

import argparse
from pathlib import Path
from typing import Any

import jaxbil
from jaxbil.cli.output import run_and_summarise


def add_to(commands: Any) -> None:
    about = "find the circuits in a transformer's MLP, and check them on text"
    description = (
        f"F{about[1:]}. Repeat the command to resume. Repeat it with other features, prompts, directions or "
        "ablations to reuse its decomposition and its pass over the text."
    )
    parser = commands.add_parser("circuits", help=about, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub repo")
    add("--layer", type=int, required=True, metavar="N", help="counted from 0")
    add("--sae-out", required=True, metavar="SAE", help="an SAE of that layer's mlp-out")
    add("--sae-in", metavar="SAE", help="an SAE of its mlp-in or resid-mid")
    add("--point-in", choices=("mlp-in", "resid-mid"), help="which of those, if its files do not say")
    add("--scale-attn", action=argparse.BooleanOptionalAction, help="override the attention scale")
    add("--text", dest="dataset", required=True, metavar="FILE", help=".txt or .jsonl, gzipped or not, or a folder")
    add("--documents", type=int, metavar="N", help="read only the first N")
    add("--out", type=Path, metavar="DIR", default=Path("runs/circuits"), help="the run folder (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the run that is in the folder")
    add("--ranks", type=int, nargs="+", metavar="K", help="default: 1 2 4 8 16 32 60; `--ranks 2` is far quicker")
    add("--leading", type=int, metavar="N", help="features to describe for each score (default: 8)")
    add("--ablations", type=int, metavar="N", help="how many of them to ablate (default: 3)")
    many = {"nargs": "+", "action": "extend"}
    add("--features", type=int, metavar="F", help="describe these output features first", **many)
    add("--prompts", metavar="TEXT", help="find features that are active at the end of these", **many)
    add("--against", metavar="TEXT", help="and not at the end of these", **many)
    add("--unembed", metavar="WORDS", help='a direction to draw, as in "bad - good"', **many)
    add("--inputs-at", metavar="TEXT", help="draw the MLP's input at the end of this text", **many)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    run_and_summarise(jaxbil.CircuitsConfig, options)
