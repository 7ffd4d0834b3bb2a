"""`jaxbil circuits`."""

import argparse
from pathlib import Path
from typing import Any

import jaxbil
from jaxbil.cli import hosts
from jaxbil.cli.running import add_precision_option, add_reading_options, run_and_summarise

_MANY = {"nargs": "+", "action": "extend"}


def add_to(commands: Any) -> None:
    about = "find the circuits in a language model's MLP, and check them on text"
    description = (
        f"F{about[1:]}. Repeat the command to resume. Repeat it with other features, prompts or ablations to reuse "
        "its decomposition and its pass over the text, or with other tokens to reuse its fit. The earlier results are "
        "then kept in a subfolder."
    )
    parser = commands.add_parser("circuits", help=about, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a Hub repo as owner/name or owner/name@revision")
    add("--layer", type=int, metavar="N", help="counted from 0 (default: that of the attribution's leading neuron)")
    add("--scale-attn", action=argparse.BooleanOptionalAction, help="override a bilinear model's attention scale")
    add("--text", dest="dataset", required=True, metavar="TEXT", help="the text to analyse, such as tinystories:1000")
    add("--documents", type=int, metavar="N", help="analyse only the first N distinct ones")
    add(
        "--context", type=int, metavar="N", help="tokens to read of each document (default: 512, or a bilinear model's)"
    )
    add("--out", type=Path, metavar="DIR", default=Path("runs/circuits"), help="the run folder (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the folder's run, once the new one has finished")
    _add_outputs(parser.add_argument_group("what to explain", "Give any of the first four, or one of the others."))
    _add_inputs(parser.add_argument_group("input features"))
    _add_training(parser.add_argument_group("the quadratic fit, and trained SAEs"))
    _add_description(parser.add_argument_group("what to measure and describe"))
    add_precision_option(parser)
    add_reading_options(parser)
    hosts.add_resource_options(parser)
    parser.set_defaults(run=run)


def _add_outputs(group: Any) -> None:
    add = group.add_argument
    add("--tokens", metavar="WORD", help='logits, each with its space: " not", or a difference " bad - good"', **_MANY)
    add("--neurons", type=_neuron, metavar="N", help="the MLP's whole output along what each of these writes", **_MANY)
    add("--attribution", metavar="DIR", help="the leading neurons of this run of `jaxbil attribute`")
    add("--directions", metavar="FILE", help="vectors of mlp-out, in a .npy, .npz, .safetensors or .pt file")
    add("--sae-out", metavar="SAE", help="an SAE of that layer's mlp-out, a transcoder, or a collection of either")
    add("--train-saes", action="store_true", help="train top-k SAEs of the MLP's input and output")


def _neuron(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(
            f"{text!r} is no whole number. For neuron 13.658, give --layer 13 --neurons 658."
        )
    return int(text)


def _add_inputs(group: Any) -> None:
    points = ("mlp-in", "mlp-normed", "resid-mid", "resid-pre")
    group.add_argument("--sae-in", metavar="SAE", help="an SAE of the MLP's input, before or after its norm")
    group.add_argument("--point-in", choices=points, help="the hook point that it reads, if its files do not say")


def _add_training(group: Any) -> None:
    add = group.add_argument
    add("--fit", metavar="DIR", help="reuse the fit in this run of `jaxbil quadratic` or `jaxbil circuits`")
    add("--train-text", metavar="TEXT", help="fit and train on this (default: on at most half of --text)")
    add(
        "--fit-tokens",
        type=int,
        metavar="N",
        help="tokens to fit on (default: about 64 times the width, or more for an SAE)",
    )
    add("--sae-tokens", type=int, metavar="N", help="tokens to train the SAEs on (default: 250000)")
    add("--sae-expansion", type=int, metavar="N", help="latents for each dimension of the model (default: 4)")
    add("--sae-k", type=int, metavar="N", help="latents that are active on a token (default: 32)")
    add("--sae-epochs", type=int, metavar="N", help="default: 4")
    add("--sae-batch-size", type=int, metavar="N", help="in tokens (default: 512)")
    add("--sae-learning-rate", type=float, metavar="RATE", help="default: 0.002")


def _add_description(group: Any) -> None:
    add = group.add_argument
    add(
        "--positions",
        choices=("all", "last", "likely"),
        help="those that count: each document's last, or where a token is likely (default: that for tokens, else all)",
    )
    add(
        "--precision",
        type=float,
        metavar="X",
        help="stop reading once each nonlinear share is known to ± this; 0 reads the whole text (default: 0.1)",
    )
    add("--ranks", type=int, nargs="+", metavar="K", help="default: 1 2 4 8 16 32 60; `--ranks 2` is far quicker")
    add(
        "--explore",
        action=argparse.BooleanOptionalAction,
        help="explain every feature on the page, at the cost of one dense eigendecomposition each (default: yes)",
    )
    add("--leading", type=int, metavar="N", help="features to describe for each score (default: 8)")
    add("--ablations", type=int, metavar="N", help="how many of them to ablate (default: 3)")
    add("--features", type=int, metavar="F", help="describe these output features first", **_MANY)
    add("--prompts", metavar="PROMPT", help="find features that are active at the end of these", **_MANY)
    add("--against", metavar="PROMPT", help="and not at the end of these", **_MANY)
    add("--unembed", metavar="WORDS", help='a direction to draw, as in " bad - good"', **_MANY)
    add("--inputs-at", metavar="PROMPT", help="draw the MLP's input at the end of this text", **_MANY)


def run(options: argparse.Namespace) -> None:
    run_and_summarise(jaxbil.CircuitsConfig, options)
