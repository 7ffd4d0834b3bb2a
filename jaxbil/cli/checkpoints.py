"""The arguments that name a checkpoint, for the commands that take one."""

import argparse
from collections.abc import Collection
from typing import Any

import jaxbil
from jaxbil.errors import CheckpointError, InputError

# For each kind of model, its loader and the options that it takes.
_LOADERS = {
    "transformer": ("load_transformer", ("scale_attn", "tokenizer")),
    "sae": ("load_sae", ("layer", "point", "expansion", "k", "tag", "input_scale", "transcoder")),
    "bilinear_mlp": ("load_classifier", ("residual", "gate")),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a transformer")
    group.add_argument("--scale-attn", action=argparse.BooleanOptionalAction, help="override the attention scale")
    group.add_argument("--tokenizer", metavar="NAME", help="ts-4096, mistral or gpt2")
    group = parser.add_argument_group("for an SAE", "Choose one from a collection, or say what its files do not.")
    for flag, kind in (("layer", int), ("point", str), ("expansion", int), ("k", int), ("tag", str)):
        group.add_argument(f"--{flag}", type=kind)
    group.add_argument("--input-scale", type=float)
    group.add_argument(
        "--transcoder", action=argparse.BooleanOptionalAction, help="whether it predicts another point than it reads"
    )
    group = parser.add_argument_group("for a classifier", "Its weights show neither of these.")
    group.add_argument("--residual", action="store_true", default=None)
    group.add_argument("--gate", metavar="NAME")


def kind_of(place: str, options: argparse.Namespace) -> str:
    from jaxbil.convert.recognise import recognise

    return "sae" if options.layer is not None or options.point is not None else recognise(place)


def load(place: str, kind: str, options: argparse.Namespace) -> Any:
    if kind not in _LOADERS:
        raise CheckpointError(f"{place} is no transformer, SAE or classifier. `jaxbil info` lists its tensors.")
    loader, names = _LOADERS[kind]
    return getattr(jaxbil, loader)(place, **given_options(options, place, kind, allowed=names))


def given_options(options: argparse.Namespace, place: str, kind: str, allowed: Collection[str]) -> dict[str, Any]:
    """The checkpoint options that the user set. Any but the `allowed` ones is a mistake."""
    flags = [name for _, names in _LOADERS.values() for name in names]
    given = {name: getattr(options, name) for name in flags if getattr(options, name) is not None}
    if stray := [name for name in given if name not in allowed]:
        raise InputError(f"--{stray[0].replace('_', '-')} does not apply to {place}, whose kind is {kind}.")
    return given
