"""A small random checkpoint in the original format, and that model in plain float64."""

import json

import numpy as np
import safetensors.numpy
import tokenizers
from scipy.special import expit, ndtr

WORDS = ["[UNK]", "[BOS]", "[EOS]", *"abcdefghijklmnopq"]
CONFIG = {"n_layer": 2, "n_head": 2, "n_ctx": 12, "d_model": 8, "d_hidden": 6, "tokenizer": "letters"}
TOKENS = np.random.default_rng(0).integers(0, len(WORDS), (2, 7))


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[BOS] $A [EOS]", special_tokens=[("[BOS]", 1), ("[EOS]", 2)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "[EOS]"}))


def write_merges(folder):
    """A tokenizer in the files that GPT-2 first had."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "a": 1, "b": 2, "Ġ": 3, "ab": 4}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")


def write_transformer(folder, **options):
    rows = 12 if options.get("bilinear", True) else 6
    layer = {"attn.qkv.weight": (24, 8), "attn.o.weight": (8, 8), "mlp.w.weight": (rows, 8), "mlp.p.weight": (8, 6)}
    layer.update({"mlp.w.bias": rows, "mlp.p.bias": 8} if options.get("bias") else {})
    shapes = {f"transformer.h.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes.update(dict.fromkeys(["transformer.wte.weight", "lm_head.weight"], (len(WORDS), 8)))
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**CONFIG, **options}))
    return weights


def reference(weights, tokens, bilinear=True, gate=None, bias=False, normalization=True, scale_attn=True):
    """Logits for one row of tokens, and the activations by (point, layer)."""
    weights = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None] * [1, 0.01])

    def norm(x):
        return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-8) if normalization else x

    x, seen = weights["transformer.wte.weight"][tokens], {}
    for layer in range(2):
        own = {name.removeprefix(f"transformer.h.{layer}."): array for name, array in weights.items()}
        parts, heads = np.split(norm(x) @ own["attn.qkv.weight"].T, 6, axis=1), []
        for query, key, value in (parts[0::2], parts[1::2]):
            query, key = ((v[:, :2] + 1j * v[:, 2:]) * turns for v in (query, key))
            odds = np.tril(np.exp((query @ key.conj().T).real / 2))
            heads.append(odds / odds.sum(1, keepdims=True) @ value)
        attended = np.hstack(heads) @ own["attn.o.weight"].T
        middle = x + attended / (2 if scale_attn else 1)
        hidden = norm(middle) @ own["mlp.w.weight"].T + own.get("mlp.w.bias", 0)
        left, right = np.split(hidden, 2, axis=1) if bilinear else (hidden, 1)
        left = left * {"silu": expit, "gelu": ndtr}[gate](left) if gate else left
        out = (left * right) @ own["mlp.p.weight"].T + own.get("mlp.p.bias", 0)
        points = {"resid-pre": x, "attn-out": attended, "resid-mid": middle, "mlp-in": norm(middle), "mlp-out": out}
        x = middle + out
        seen.update({(point, layer): value for point, value in {**points, "resid-post": x}.items()})
    return norm(x) @ weights["lm_head.weight"].T, seen
