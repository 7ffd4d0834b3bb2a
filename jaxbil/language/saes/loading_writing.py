"""Choose the library under whose names an SAE is exported."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np

from jaxbil.errors import InputError
from jaxbil.language.saes.formats import dictionary_learning, saelens, sparsify, tdooms
from jaxbil.language.saes.sae import SAE, Origin
from jaxbil.storage.export import Export

# Each takes the config, the weights and the library's own config, and gives None if it cannot express that SAE.
_WRITERS = {
    "saelens": saelens.as_export,
    "sparsify": sparsify.as_export,
    "tdooms": tdooms.as_export,
    "dictionary_learning": dictionary_learning.as_export,
}


def sae_export(sae: SAE) -> Export:
    """For the library that it came from, or else for the first that computes the same function."""
    weights = jax.device_get(sae.weights())
    if sae.origin is not None and sae.origin.library in _WRITERS:
        write = _WRITERS[sae.origin.library]
        if checkpoint := write(sae.config, weights, json.loads(sae.origin.config)):
            return _as_in_the_source(checkpoint, sae.origin)
    for write in _WRITERS.values():
        if checkpoint := write(sae.config, weights, {}):
            return checkpoint
    raise InputError(
        f"No SAE library has a class for {sae.config}. Export its arrays alone, with export_model(sae.weights(), path)."
    )


def _as_in_the_source(checkpoint: Export, origin: Origin) -> Export:
    """With the tensors that only training reads, and in the file's own precision if that loses nothing."""
    dtypes = {name: jnp.dtype(dtype) for name, dtype in json.loads(origin.dtypes).items()}
    tensors = dict(checkpoint.tensors)
    narrow = {
        name: dtypes[name] for name in tensors if name in dtypes and dtypes[name].itemsize < tensors[name].itemsize
    }
    with np.errstate(over="ignore"):
        narrowed = {name: tensors[name].astype(dtype) for name, dtype in narrow.items()}
    config = dict(checkpoint.config or {})
    # All or none, since the libraries give a whole module one dtype.
    if all(np.array_equal(array, tensors[name]) for name, array in narrowed.items()):
        tensors.update(narrowed)
    elif "dtype" in config:
        config["dtype"] = "float32"
    for name, values in json.loads(origin.unused).items():
        tensors[name] = np.array(values, dtypes[name])
    return dataclasses.replace(checkpoint, tensors=tensors, config=config)
