"""The arguments that name a checkpoint, for the commands that take one."""

import argparse
from typing import Any

from jaxbil.convert.classifier import load_classifier
from jaxbil.convert.recognise import recognise
from jaxbil.convert.saes import load_sae
from jaxbil.convert.transformer import load_transformer
from jaxbil.errors import CheckpointError, InputError

_LOADERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "transformer": (load_transformer, ("scale_attn", "tokenizer")),
    "sae": (load_sae, ("layer", "point", "expansion", "k", "tag", "input_scale", "transcoder")),
    "bilinear_mlp": (load_classifier, ("residual", "gate")),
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
    return "sae" if options.layer is not None or options.point is not None else recognise(place)


def load(place: str, kind: str, options: argparse.Namespace) -> Any:
    if kind not in _LOADERS:
        raise CheckpointError(f"{place} is no transformer, SAE or classifier. `jaxbil info` lists its tensors.")
    loader, names = _LOADERS[kind]
    flags = [name for _, some in _LOADERS.values() for name in some]
    given = {name: getattr(options, name) for name in flags if getattr(options, name) is not None}
    if stray := [name for name in given if name not in names]:
        raise InputError(f"--{stray[0].replace('_', '-')} does not apply to {place}, whose kind is {kind}.")
    return loader(place, **given)
