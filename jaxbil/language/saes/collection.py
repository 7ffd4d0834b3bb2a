"""Collections of SAEs, a folder for each: choosing one by its layer and point, and what the folders' names tell."""

import re
from pathlib import PurePath

from jaxbil.errors import CheckpointError, InputError, suggest
from jaxbil.language.saes.formats import tdooms
from jaxbil.language.saes.sae import SAE_POINTS, SAEConfig
from jaxbil.storage.source import Source
from jaxbil.tensor.arrays import as_python

# Folder names by point, as sparsify and SAELens give them. A repo cannot be listed offline, so each is tried.
_FOLDERS = {
    "mlp-out": ("layers.{}.mlp", "h.{}.mlp", "blocks.{}.hook_mlp_out"),
    "mlp-in": ("layers.{}.mlp", "h.{}.mlp", "blocks.{}.mlp.hook_in", "blocks.{}.ln2.hook_normalized"),
    "mlp-normed": ("blocks.{}.ln2.hook_normalized",),
    "resid-post": ("layers.{}", "h.{}", "blocks.{}.hook_resid_post"),
    "resid-mid": ("blocks.{}.hook_resid_mid", "blocks.{}.hook_mlp_in"),
    "resid-pre": ("blocks.{}.hook_resid_pre",),
    "attn-out": ("layers.{}.self_attn", "layers.{}.attention", "h.{}.attn", "blocks.{}.hook_attn_out"),
}
# OpenAI's GPT-2 SAEs have a repo for each point.
_ANY_POINT = ("v5_32k_layer_{}", "v5_128k_layer_{}")
_MOST_LISTED = 12

# Folders that only lay out a release: Gemma Scope's, sparsify's, and those of the Hub's cache.
_LAYOUT_FOLDER = re.compile(
    r"layer_\d+(_width_\w+)?|width_\w+|average_l0_\d+|canonical|(layers|h)\.\d+(\.\w+)?|seed\d+|snapshots|[0-9a-f]{40}"
)
_GEMMA_TRANSCODERS = re.compile(r"gemma-scope-.*-transcoders")


def locate(
    source: Source, layer: int | None, point: str | None, expansion: int | None, k: int | None, tag: str | None
) -> Source:
    """With no `point`, the MLP's output comes first."""
    if (expansion, k, tag) != (None, None, None) or tdooms.is_collection(source):
        return tdooms.locate(source, layer, point, expansion, k, tag)
    layer = as_python(layer)
    if type(layer) is not int or layer < 0:
        raise InputError(f"Choosing an SAE needs a layer, counted from 0, as in layer=7; got {layer!r}.")
    points = list(_FOLDERS) if point is None else [_checked_point(point)]
    patterns = dict.fromkeys(pattern for each in points for pattern in _FOLDERS[each])
    names = [pattern.format(layer) for pattern in (*patterns, *_ANY_POINT)]
    for name in names:
        if (source / name).find("cfg.json"):
            return source / name
    if source.is_out_of_reach():
        raise source.missing(f"{names[0]}/cfg.json")
    wanted = f"layer {layer}" if point is None else f"{point} at layer {layer}"
    raise CheckpointError(
        f"{source} has no SAE for {wanted}, in a folder such as {names[0]}. "
        f"Check the layer, or give one SAE's own folder.{_listing(source)}"
    )


def check_choice(config: SAEConfig, point: str | None, source: Source) -> None:
    """A folder's name does not tell an SAE of the MLP's output from a transcoder, which reads its input."""
    if point is None or config.point is None:
        return
    point = point.replace("_", "-")
    if point != config.point and not (config.transcoder and point == "mlp-out"):
        raise CheckpointError(f"{source} reads {config.point}, not {point}. Give a collection of SAEs of {point}.")


def _checked_point(point: object) -> str:
    name = str(point).replace("_", "-")
    if name not in SAE_POINTS:
        raise InputError(f"There is no point {point!r}. {suggest(name, SAE_POINTS)}")
    return name


def _listing(source: Source) -> str:
    if source.repo is not None:
        return ""
    names = sorted(path.name for path in source.folder.iterdir() if path.is_dir())
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return f" It has: {', '.join(names[:_MOST_LISTED])}{more}." if names else ""


def names_a_transcoder(file: PurePath) -> bool:
    """Whether the file or its release is called a transcoder.

    The release is the nearest folder that is no mere layout. One further up, such as a project's, may hold SAEs too.
    """
    *folders, name = (part.lower() for part in file.parts)
    release = next((folder for folder in reversed(folders) if not _LAYOUT_FOLDER.fullmatch(folder)), "")
    return "transcoder" in name or "transcoder" in release or any(map(_GEMMA_TRANSCODERS.search, folders))
