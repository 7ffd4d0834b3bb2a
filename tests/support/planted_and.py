"""Hand-built transformers for the template "e {a|b} {c|d} f" and its like, whose answer "g - h" is an AND.

They have no norms and no positions. Head 0.1 copies the first slot to later tokens in all of them.
"""

import numpy as np
import safetensors.numpy
from toy_transformer import WORDS, write_tokenizer, write_transformer

import jaxbil

TEMPLATE = "e {a|b} {c|d}"
ANSWER = "g - h"
ONE, FIRST, SECOND, COPIED, IS_FIRST, MADE, OUT = range(7)  # the stream's dimensions


def build(folder, plant, **options):
    """`plant(layers)` sets further weights. A head has four dimensions, and the MLP's gate comes before its up."""
    shapes = write_transformer(folder, normalization=False, scale_attn=False, **options)
    weights = {name: np.zeros_like(array) for name, array in shapes.items()}
    embedding = weights["transformer.wte.weight"]
    embedding[:, ONE] = 1
    for word, dimension, value in (("a", FIRST, 1), ("b", FIRST, -1), ("c", SECOND, 1), ("d", SECOND, -1)):
        embedding[WORDS.index(word), dimension] = value
    embedding[[WORDS.index("a"), WORDS.index("b")], IS_FIRST] = 1
    weights["lm_head.weight"][WORDS.index("g"), OUT] = 1
    layers = []
    for layer in range(2):
        weights[f"transformer.h.{layer}.attn.rotary.inv_freq"] = np.zeros(2, np.float32)
        own = {
            name: weights[f"transformer.h.{layer}.{name}.weight"] for name in ("attn.qkv", "attn.o", "mlp.w", "mlp.p")
        }
        pieces = [*np.split(own["attn.qkv"], 3), own["attn.o"], *np.split(own["mlp.w"], 2), own["mlp.p"]]
        layers.append(dict(zip(("query", "key", "value", "output", "gate", "up", "down"), pieces, strict=True)))
    first = layers[0]
    first["query"][4, ONE] = first["key"][4, IS_FIRST] = 10
    first["value"][4, FIRST] = first["output"][COPIED, 4] = 1
    plant(layers)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    write_tokenizer(folder)
    return jaxbil.load_transformer(folder)


def neuron(layer, index, gate, up, writes, weight=1):
    for dimension, value in gate.items():
        layer["gate"][index, dimension] = value
    layer["up"][index, up] = 1
    layer["down"][writes, index] = weight


def products(layers):
    """Neuron 0.2 makes 3/4 of the effect of 16, and 1.4 makes 1/4. 1.0 only passes it on, and 1.5 carries one slot."""
    neuron(layers[0], 2, {COPIED: 1}, SECOND, MADE, 3)
    neuron(layers[1], 0, {MADE: 1}, ONE, OUT)
    neuron(layers[1], 4, {SECOND: 1}, COPIED, OUT)
    neuron(layers[1], 5, {COPIED: 1}, ONE, OUT, 10)
