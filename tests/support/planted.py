"""A one-layer transformer and SAEs in which one feature is, by hand, the product of two groups of input features."""

import json

import numpy as np
from toy_transformer import write_tokenizer

import jaxbil
from jaxbil.language.model.families.bilinear import Bilinear
from jaxbil.language.model.tokenizer import LazyTokenizer
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE, SAEConfig
from jaxbil.storage.source import Source

WIDTH, FEATURE, GROUPS = 24, 7, ([3, 11, 20, 31], [5, 14, 27, 38])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def make_sae(encoder, decoder, point, activation="topk", bias=0.0, threshold=None, **options):
    weights = {
        "encoder": encoder,
        "decoder": decoder,
        "encoder_bias": np.full(len(encoder), bias),
        "decoder_bias": np.full(decoder.shape[1], bias),
        **({} if threshold is None else {"threshold": np.full(len(encoder), threshold)}),
    }
    return SAE(SAEConfig(**{"activation": activation, "k": 4, "point": point, "layer": 0, **options}), weights)


def planted(folder, bias=False):
    """Every feature's matrix has the same norm. Returns the model, both SAEs and the two directions."""
    rng = np.random.default_rng(0)
    config = Bilinear(layers=1, heads=2, context=12, width=WIDTH, hidden=96, vocabulary=20, bias=bias).config()
    weights = {name: rng.standard_normal(shape) / 5 for name, shape in config.layer_shapes().items()}
    a, b = np.linalg.qr(rng.standard_normal((WIDTH, 2)))[0].T
    w, p = weights["mlp.w.weight"], weights["mlp.p.weight"]
    w[0], w[96], p[FEATURE], p[:, 0] = a, b, 0, 0
    p[FEATURE, 0] = 1
    p /= np.asarray(jaxbil.frobenius_norm(jaxbil.Interaction(w[:96], w[96:], p)))[:, None]
    weights = {f"transformer.h.0.{name}": np.float32(array) for name, array in weights.items()}
    weights.update(
        {name: rng.standard_normal((20, WIDTH), np.float32) for name in ("transformer.wte.weight", "lm_head.weight")}
    )
    write_tokenizer(folder)
    lm = Transformer(config, weights, LazyTokenizer(Source(folder), None))
    inputs = unit(rng.standard_normal((48, WIDTH)))
    for group, direction in zip(GROUPS, (a, b), strict=True):
        inputs[group] = unit(direction + 0.3 * inputs[group])
    return lm, make_sae(np.eye(WIDTH), np.eye(WIDTH), "mlp-out"), make_sae(inputs, inputs, "mlp-in"), (a, b)


def stories(count=60, seed=0):
    rng = np.random.default_rng(seed)
    texts = (" ".join(rng.choice(list("abcdefghijklmnopq"), rng.integers(1, 16))) for _ in range(2 * count))
    return list(dict.fromkeys(texts))[:count]


HOSTILE = "</script><script>window.ran=1</script>"
HOSTILE_TEXTS = [text.replace("q", HOSTILE) for text in stories()]


def saved_config(folder):
    """The planted model and its SAEs on disk, with a text in which one token is markup."""
    lm, sae_out, sae_in, _ = planted(folder / "tokenizer")
    tokenizer = folder / "tokenizer" / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"q"', json.dumps(HOSTILE)).replace('"Whitespace"', '"WhitespaceSplit"')
    )
    for name, model in {"lm": lm, "out": sae_out, "in": sae_in}.items():
        jaxbil.save_model(model, folder / name)
    (folder / "text.txt").write_text("\n".join(HOSTILE_TEXTS))
    paths = {"model": folder / "lm", "sae_out": folder / "out", "sae_in": folder / "in", "dataset": folder / "text.txt"}
    return jaxbil.CircuitsConfig(**paths, layer=0)
