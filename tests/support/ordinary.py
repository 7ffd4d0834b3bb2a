"""Tiny models whose MLPs are not bilinear, with their fits, and their activations in float64."""

import numpy as np
from families import altered
from toy_transformer import write_tokenizer

import jaxbil

LAYER = 0


def random_texts(count, seed):
    """Of one length, so that they make one array and one compiled shape."""
    return [" ".join(row) for row in np.random.default_rng(seed).choice(list("abcdefghijklmnopq"), (count, 14))]


def fitted_model(case, folder, texts, layer=LAYER):
    write_tokenizer(altered(case, folder))
    lm = jaxbil.load_transformer(folder)
    return lm, jaxbil.fit_quadratic(lm, layer, texts, context=16)


def tokens_of(lm, texts):
    return np.array(lm.tokenizer(texts)["input_ids"])


def at(lm, point, texts, layer=LAYER):
    """A float64 row for every token but each text's first."""
    values = np.asarray(lm.activations(tokens_of(lm, texts), point, layer), np.float64)[:, 1:]
    return values.reshape(-1, values.shape[-1])


def random_rows(count, width):
    return np.random.default_rng(2).standard_normal((count, width)) / 3


def least_squares(x, y):
    weights = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y, rcond=1e-5)[0]  # a LayerNorm leaves a dimension empty
    return lambda new: np.c_[new, np.ones(len(new))] @ weights
