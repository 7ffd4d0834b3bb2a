"""What a checkpoint's name says where its files are silent."""

import re
from pathlib import PurePath

from jaxbil.language.saes.formats import common
from jaxbil.language.saes.formats.common import Place

# Folders that only lay out a release: Gemma Scope's, sparsify's, and those of the Hub's cache.
_LAYOUT = re.compile(
    r"layer_\d+(_width_\w+)?|width_\w+|average_l0_\d+|canonical|(layers|h)\.\d+(\.\w+)?|seed\d+|snapshots|[0-9a-f]{40}"
)
_GEMMA_TRANSCODERS = re.compile(r"gemma-scope-.*-transcoders")
_GEMMA_LAYER = re.compile(r"(?:^|/)layer_(\d+)[/_]width_")
_GEMMA_1_KIND = re.compile(r"gemma-scope-\d+b-(?:pt|it)-(res|mlp|att|transcoders)\b")
_GEMMA_2_KIND = re.compile(r"(?:^|/)(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_\d+_width_")
# The attention SAEs read the heads before their output projection, which is none of jaxbil's points.
_GEMMA_POINTS = {
    "res": "resid-post",
    "mlp": "mlp-out",
    "att": "blocks.{layer}.attn.hook_z",
    "transcoders": "mlp-normed",  # Gemma Scope 1 folded the norm's gain into the MLP
    "resid_post": "resid-post",
    "mlp_out": "mlp-out",
    "attn_out": "model.layers.{layer}.self_attn.o_proj.input",
    "transcoder": "mlp-in",
}


def names_a_transcoder(file: PurePath) -> bool:
    """Whether the file or its release is called a transcoder.

    The release is the nearest folder that is no mere layout. One further up, such as a project's, may hold SAEs too.
    """
    *folders, name = (part.lower() for part in file.parts)
    release = next((folder for folder in reversed(folders) if not _LAYOUT.fullmatch(folder)), "")
    return "transcoder" in name or "transcoder" in release or any(map(_GEMMA_TRANSCODERS.search, folders))


def gemma_scope_place(file: PurePath) -> Place:
    path = file.as_posix()
    layers = _GEMMA_LAYER.findall(path)
    if not layers:
        return Place("hook_embed") if "/embedding/width_" in path else Place()
    layer = int(layers[-1])
    kinds = _GEMMA_2_KIND.findall(path) or _GEMMA_1_KIND.findall(path)
    return Place(_GEMMA_POINTS[kinds[-1]].format(layer=layer) if kinds else None, layer)


def sparsify_place(file: PurePath, transcoder: bool) -> Place:
    """sparsify names each folder after a module. An SAE reads that module's output, and a transcoder replaces it."""
    folder = file.parent.parent if re.fullmatch(r"seed\d+", file.parent.name) else file.parent
    return common.of_module(folder.name, reads_input=transcoder) or Place()
