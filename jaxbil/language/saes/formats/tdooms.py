"""The SAEs of Pearce et al., and the names under which they are published."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from jaxbil.errors import CheckpointError, InputError
from jaxbil.language.saes.formats.common import Config, Weights, origin
from jaxbil.language.saes.formats.hook_points import HookPoint, remarks
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.export import Export
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source
from jaxbil.storage.tensors import Tensors
from jaxbil.tensor.arrays import as_count

FILES = ("model.safetensors",)
_EXPANSIONS = {"tdooms/ts-medium-scope": 4, "tdooms/fw-small-scope": 4, "tdooms/fw-medium-scope": 8}
_PUBLISHED_K = 30
_FOLDER = re.compile(r"\d+-[a-z-]+-x\d+-k\d+")
# `normalize` and `kwargs` are among these because the original code stores them and never applies them.
_HARMLESS = (
    *("lr", "in_batch", "out_batch", "n_buffers", "n_batches", "n_ctx", "val_steps", "dead_thresh", "tag"),
    *("normalize", "init_scale", "decoder_decay", "normalize_decoder", "kwargs"),
)


def convert(options: Options, path: Path) -> SAE:
    width = options.count("d_model")
    latents = width * options.count("expansion")
    bilinear = options.get("bilinear_encoder", bool, False)
    biased = options.get("encoder_bias", bool, False)
    options.choice("token_lookup", [False], False)
    point = options.get("point", list)
    if [type(item) for item in point] != [str, int]:
        raise options.invalid("point", 'a name and a layer, such as ["mlp-out", 7]')
    through = options.get("passthrough", int | list, [])
    through = through if isinstance(through, list) else [through]
    if not all(type(index) is int and -width <= index < width for index in through):
        raise options.invalid("passthrough", f"indices below {width}")
    config = SAEConfig(
        activation="signed_topk",
        k=options.count("k", latents),
        bilinear=bilinear,
        passthrough=tuple(index % width for index in through),
        transcoder=options.get("target", list, point) != point,
        point=point[0].replace("_", "-"),
        layer=point[1],
    )
    options.refuse_unknown(_HARMLESS)

    tensors = Tensors.open(path)
    rows = latents * (2 if bilinear else 1)
    weights = {
        "encoder": tensors.floats("w_enc.weight", rows, width),
        "encoder_bias": tensors.floats("w_enc.bias", rows) if biased else np.zeros(rows, np.float32),
        "decoder": tensors.floats("w_dec.weight", width, latents).T,
        "decoder_bias": tensors.floats("b_dec", width),
    }
    tensors.finish()
    return SAE(config, weights, origin("tdooms", options.values, tensors))


def as_export(config: SAEConfig, weights: Weights, original: Config) -> Export | None:
    latents, width = weights["decoder"].shape
    if config.activation != "signed_topk" or not config.center or config.normalize or "skip" in weights:
        return None
    if latents % width or config.point is None or config.layer is None:
        return None
    tensors = {
        "w_enc.weight": weights["encoder"],
        "w_dec.weight": weights["decoder"].T,
        "b_dec": weights["decoder_bias"],
    }
    biased = bool(original.get("encoder_bias") or weights["encoder_bias"].any())
    if biased:
        tensors["w_enc.bias"] = weights["encoder_bias"]
    settings = {
        "point": [config.point, config.layer],  # first, so that the original spelling wins
        **original,
        "d_model": width,
        "expansion": latents // width,
        "k": config.k,
        "bilinear_encoder": config.bilinear,
        "encoder_bias": biased,
    }
    implied = HookPoint(config.point, config.layer)
    settings |= remarks(config, implied, transcoder=config.transcoder and not original.get("target"))
    if config.passthrough:
        settings.setdefault("passthrough", list(config.passthrough))
    return Export(tensors, settings)


def is_collection(source: Source) -> bool:
    if source.repo is not None:
        return source.repo.startswith("tdooms/")
    return any(_FOLDER.match(path.name) for path in _local_collection(source).iterdir())


def locate(
    source: Source, layer: int | None, point: str | None, expansion: int | None, k: int | None, tag: str | None
) -> Source:
    """The folder `{layer}-{point}-x{expansion}-k{k}[-{tag}]` in a model's collection."""
    if layer is None or not isinstance(point, str):
        raise InputError('Choosing an SAE needs both a layer and a point, as in layer=7, point="mlp-out".')
    expansion = None if expansion is None else as_count("expansion", expansion)
    k = None if k is None else as_count("k", k)
    start = f"{layer}-{point.replace('_', '-')}"
    end = f"-{tag}" if tag else ""
    if source.repo is not None:
        repo = source.repo.removesuffix("-scope") + "-scope"
        expansion = expansion or (None if tag else _EXPANSIONS.get(repo))
        if expansion is None:
            raise InputError(f"Give the expansion of this SAE in {repo}, as in expansion=16.")
        return dataclasses.replace(source, repo=repo) / f"{start}-x{expansion}-k{k or _PUBLISHED_K}{end}"

    folder = _local_collection(source)
    names = sorted(path.name for path in folder.iterdir() if path.is_dir())
    pattern = f"{re.escape(start)}-x{expansion or '[0-9]+'}-k{k or '[0-9]+'}{re.escape(end)}"
    matches = [name for name in names if re.fullmatch(pattern, name)]
    if len(matches) != 1:
        raise CheckpointError(
            f"{len(matches)} SAEs in {folder} match layer={layer}, point={point}, expansion={expansion}, k={k}, "
            f"tag={tag}. Choose from: {', '.join(matches or names) or 'none'}."
        )
    return Source(folder / matches[0])


def _local_collection(source: Source) -> Path:
    scope = source.folder.parent / f"{source.folder.name}-scope"
    return scope if scope.is_dir() else source.folder
