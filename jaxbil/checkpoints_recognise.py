"""Which kind of model a path or repo holds."""

from pathlib import Path

from jaxbil.classifiers.models.loading import SETTINGS, is_classifier
from jaxbil.language.model.families import catalog
from jaxbil.language.model.loading import refuse_adapter
from jaxbil.language.saes.formats import gemma_scope
from jaxbil.language.saes.loading import config_source, library_of
from jaxbil.storage import models
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source, local_path
from jaxbil.storage.tensors import Tensors, embedded_config

_ENCODERS = {"W_enc", "w_enc.weight", "encoder.weight"}
_EMBEDDINGS = ("embed_tokens.weight", "embed_in.weight", "wte.weight")
_TRANSFORMER_KEYS = {"n_layer", "d_hidden"}


def recognise(place: str) -> str:
    """One of "transformer", "sae", "bilinear_mlp", or "tensors" for weights that are none of them."""
    source = config_source(Source.of(place))
    path = local_path(place)
    if path.is_file() and path.suffix != ".json":
        return _kind_of_file(path, source)
    if kind := models.kind_of(source):
        return kind
    if path.is_dir() and source.find("model.safetensors"):
        options = _config_beside(source)
        if options is None or options.values.keys() == SETTINGS:  # an export of plain arrays, or of a classifier
            return _kind_of_file(path / "model.safetensors", source)
        if not catalog.is_ordinary(options) and is_classifier(Tensors.open(path).shapes()):  # with its author's config
            return "bilinear_mlp"
    if not source.find("config.json"):
        refuse_adapter(source)
    config = source.require("config.json", "cfg.json", *gemma_scope.FILES)
    return "transformer" if config.name == "config.json" and _is_transformer(Options.load(config)) else "sae"


def _is_transformer(options: Options) -> bool:
    """Of any architecture, so that `load_transformer` can refuse an unknown one by its name."""
    return "n_layer" in options.values or (catalog.is_ordinary(options) and not library_of(options))


def _kind_of_file(file: Path, source: Source) -> str:
    """The tensors must agree with the config: a folder may also hold an optimiser's state, or unrelated weights."""
    names = Tensors.open(file).shapes().keys()
    if is_classifier(names):
        return "bilinear_mlp"
    if gemma_scope.needs_no_config(file) and gemma_scope.is_sae(names):
        return "sae"
    if file.suffix == ".npz":
        return "tensors"
    like_sae = bool(names & _ENCODERS)
    like_transformer = any(
        name.startswith(("transformer.", "lm_head.")) or name.endswith(_EMBEDDINGS) for name in names
    )
    if not like_sae and not like_transformer:
        return "tensors"
    options = embedded_config(file) or _config_beside(source)
    if options is None:
        return "tensors"
    if like_transformer and (options.values.keys() >= _TRANSFORMER_KEYS or catalog.is_ordinary(options)):
        return "transformer"
    return "sae" if like_sae and library_of(options) else "tensors"


def _config_beside(source: Source) -> Options | None:
    path = source.find("cfg.json") or source.find("config.json")
    return None if path is None else Options.load(path)
