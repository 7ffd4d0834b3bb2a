"""Which kind of model a path or repo holds."""

from pathlib import Path

from jaxbil.convert import stored
from jaxbil.convert.options import Options
from jaxbil.convert.source import Source
from jaxbil.convert.tensors import Tensors


def recognise(place: str) -> str:
    """One of "transformer", "sae", "bilinear_mlp", or "tensors" for a file that is none of them."""
    source, file = Source.of(place), Path(place).expanduser()
    if file.is_file() and file.suffix != ".json":
        tensors = Tensors.open(file)
        if "embed.weight" in tensors:
            return "bilinear_mlp"
        if file.suffix == ".npz":
            return "sae" if "W_enc" in tensors else "tensors"
        if not (source.find("cfg.json") or source.find("config.json")):
            return "tensors"
    if kind := stored.kind_of(source):
        return kind
    config = source.require("config.json", "cfg.json", "params.npz")
    return "transformer" if config.name == "config.json" and "n_layer" in Options.load(config).values else "sae"
