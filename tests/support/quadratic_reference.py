"""The quadratic fit in plain float64, and tiny models and texts to fit."""

import hashlib

import numpy as np
from families import altered
from numpy.testing import assert_allclose
from toy_transformer import WORDS, write_tokenizer

CONTEXT = 16


def with_tokenizer(case, folder, **settings):
    write_tokenizer(altered(case, folder, **settings))
    return folder


def random_texts(count, seed=0, letters=WORDS[3:]):
    """Distinct documents. Some are short enough to share a row, and some are cut at the context."""
    rng = np.random.default_rng(seed)
    return list(dict.fromkeys(" ".join(rng.choice(letters, rng.integers(4, CONTEXT + 3))) for _ in range(count)))


def padded(texts, rows=160):
    """The tokens, one document a row, and which of them count: neither padding nor a first token."""
    tokens = np.zeros((rows, CONTEXT), np.int32)
    for row, text in enumerate(texts):
        ids = [WORDS.index(word) for word in ("[BOS]", *text.split(), "[EOS]")][:CONTEXT]
        tokens[row, : len(ids)] = ids
    return tokens, tokens > WORDS.index("[BOS]")


def hash_of(text):
    """Stored fits hold these, so the hash must never change."""
    tokens = padded([text], rows=1)[0][0]
    digest = hashlib.blake2b(tokens[tokens > 0].astype("<i4").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def in_float64(arrays):
    return {name: np.asarray(array, np.float64) for name, array in arrays.items()}


def decoder_mlp(lm, layer):
    """A Llama's or a Gemma's weights, by the names that `jaxbil.MLP` takes."""
    prefix = f"model.layers.{layer}.mlp."
    own = {name.removeprefix(prefix): array for name, array in lm.weights().items() if name.startswith(prefix)}
    return in_float64({name.replace("_proj.weight", "").replace("proj.", ""): array for name, array in own.items()})


def hidden_units(weights, activation, x):
    up = x @ weights["up"].T + weights.get("up_bias", 0)
    return activation(x @ weights["gate"].T + weights.get("gate_bias", 0)) * up if "gate" in weights else activation(up)


def outputs(weights, activation, x):
    return hidden_units(weights, activation, x) @ weights["down"].T + weights.get("down_bias", 0)


def least_squares(x, y, ridge=0.0):
    """y as an affine function of x. The ridge is a share of each column's variance.

    A direction in which x varies only by rounding, as after a LayerNorm, is left out.
    """
    penalty = np.diag(np.sqrt(ridge * len(x) * x.var(0)))
    centred = np.vstack([x - x.mean(0), penalty])
    weight = np.linalg.lstsq(centred, np.pad(y - y.mean(0), ((0, len(penalty)), (0, 0))), rcond=1e-5)[0]
    return lambda new: (new - x.mean(0)) @ weight + y.mean(0)


def reference_fit(weights, activation, x):
    """The fitted function. Each unit is fitted alone, and then a ridge regression corrects what they miss together."""

    def monomials(new):
        """[units, tokens, 5]"""
        centred = new - x.mean(0)
        gate = weights.get("gate", weights["up"]) @ centred.T
        up = weights["up"] @ centred.T * ("gate" in weights)
        return np.stack([gate**2, gate * up, gate, up, np.ones_like(gate)], -1)

    coefficients = np.einsum("hct,th->hc", np.linalg.pinv(monomials(x)), hidden_units(weights, activation, x))

    def by_units(new):
        return np.einsum("htc,hc->th", monomials(new), coefficients) @ weights["down"].T

    def regressors(new):
        return np.hstack([np.einsum("htc,hc->th", monomials(new)[..., :2], coefficients[:, :2]), new])

    missed = outputs(weights, activation, x) - by_units(x)
    correction = least_squares(regressors(x), missed, ridge=2 * regressors(x).shape[1] / len(x))
    return lambda new: by_units(new) + correction(regressors(new))


def evaluated(form, x):
    left, right, out = (np.asarray(array, np.float64) for array in (form.left, form.right, form.out))
    quadratic = (x @ left.T * (x @ right.T)) @ out.T
    return quadratic if form.linear is None else quadratic + x @ np.asarray(form.linear).T + np.asarray(form.constant)


def evaluated_linear(fit, x):
    return x @ np.asarray(fit.linear.weight).T + np.asarray(fit.linear.constant)


def assert_is_the_reference_fit(fit, weights, activation, x):
    y = outputs(weights, activation, x)
    assert fit.tokens == len(x)
    assert_allclose(evaluated(fit.form, x), reference_fit(weights, activation, x)(x), atol=1e-3 * y.std(0).mean())
    assert_allclose(evaluated_linear(fit, x), least_squares(x, y)(x), atol=1e-3 * y.std(0).mean())


def unexplained(predicted, y):
    return np.mean((y - predicted) ** 2) / y.var(0).mean()
