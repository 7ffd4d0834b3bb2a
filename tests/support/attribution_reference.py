"""Attribution in plain float64, as its definition reads: whole prompts, a loop over heads, and finite differences.

Only the weights and the settings come from jaxbil. Arrays are [..., prompts, columns, width].
"""

import functools

import jax
import numpy as np
from scipy import special

from jaxbil.language.model.layout import filled

SIGNS = np.array([1.0, -1, -1, 1])[:, None, None]
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def joint(z):
    return (SIGNS * z).mean(-3, keepdims=True)


def linear(layer, x):
    return x @ (layer.weight if layer.transposed else layer.weight.T) + (0 if layer.bias is None else layer.bias)


def norm(settings, x):
    if settings.kind == "none":
        return x
    x = x - x.mean(-1, keepdims=True) * (settings.kind == "layer")
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + settings.epsilon)
    gain = 1 if settings.gain is None else settings.gain + settings.gain_offset
    return x * gain + (0 if settings.bias is None else settings.bias)


def capped(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)


class Reference:
    def __init__(self, lm, tokens, positions=None, is_real=None):
        self.model = jax.tree.map(lambda array: np.asarray(array, np.float64), filled(lm.config.layout, lm.weights()))
        self.tokens = np.asarray(tokens)
        self.positions = np.indices(self.tokens.shape)[1] if positions is None else positions
        self.is_real = np.ones(self.tokens.shape, bool) if is_real is None else is_real

    def attention(self, block, x):
        """By hook point, a list with an entry for each head."""
        settings, width = block.attention, block.attention.head_width
        projected = np.concatenate([linear(one, norm(block.attention_norm, x)) for one in settings.inputs], -1)
        vectors = np.split(projected, projected.shape[-1] // width, -1)
        if settings.interleaved:
            vectors = [*vectors[0::3], *vectors[1::3], *vectors[2::3]]
        distance = self.positions[:, :, None] - self.positions[:, None]
        visible = (distance > 0) & self.is_real[:, None] & (distance < (settings.window or np.inf))
        visible |= np.eye(self.tokens.shape[1], dtype=bool)

        def rotated(vector):
            if settings.frequencies is None:
                return vector
            pairs = len(settings.frequencies)
            turned = (vector[..., :pairs] + 1j * vector[..., pairs : 2 * pairs]) * np.exp(
                1j * self.positions[..., None] * settings.frequencies
            )
            return np.concatenate([turned.real, turned.imag, vector[..., 2 * pairs :]], -1)

        found = []
        for head in range(settings.heads):
            shared = settings.heads + head * settings.key_heads // settings.heads
            query = rotated(norm(settings.query_norm, vectors[head]))
            key, value = rotated(norm(settings.key_norm, vectors[shared])), vectors[shared + settings.key_heads]
            scores = capped(query @ key.swapaxes(-1, -2) * settings.score_scale, settings.soft_cap)
            pattern = special.softmax(np.where(visible, scores, -np.inf), -1)
            found.append((query, key, value, scores, pattern, pattern @ value))
        return dict(zip(("query", "key", "value", "scores", "pattern", "heads"), zip(*found, strict=True), strict=True))

    def neurons(self, block, x):
        projected = np.concatenate([linear(one, norm(block.mlp_norm, x)) for one in block.mlp.inputs], -1)
        gate, up = np.split(projected, 2, -1) if block.mlp.gated else (projected, 1)
        return ACTIVATIONS[block.mlp.activation](gate) * up

    def run(self, answer, unit=lambda site, count, function, x: function(x)):
        """The answers [..., prompts]. `unit` stands for every function that is not linear."""
        embedding, head, layers = self.model.embedding, self.model.head, len(self.model.blocks)
        x = embedding.tokens[self.tokens] * embedding.scale
        x = x if embedding.positions is None else x + embedding.positions[self.positions]
        x = unit(("embedding", -1), 1, lambda _, x=x: x, np.zeros_like(x))
        for number, block in enumerate(self.model.blocks):

            def after(kind, settings, raw, number=number):
                return (
                    raw if settings.kind == "none" else unit((kind, number), 1, functools.partial(norm, settings), raw)
                )

            def neurons(x, block=block):
                return self.neurons(block, x)

            def heads(x, block=block):
                return np.concatenate(self.attention(block, x)["heads"], -1)

            z = unit(("head", number), block.attention.heads, heads, x)
            middle = x + block.attention_scale * after(
                "attention norm", block.after_attention, linear(block.attention.output, z)
            )
            count = block.mlp.down.weight.shape[not block.mlp.down.transposed]
            z = unit(
                ("neuron", number),
                count,
                neurons,
                x if block.parallel else middle,
            )
            x = middle + after("mlp norm", block.after_mlp, linear(block.mlp.down, z))
        logits = linear(head.unembedding, unit(("final norm", layers), 1, lambda x: norm(head.norm, x), x))
        return unit(("answer", layers), 1, lambda x: answer(capped(x, head.soft_cap))[..., None], logits)[..., -1, 0]

    def recorded(self, answer):
        """By site: the number of its units, and their real input and output."""
        seen = {}

        def unit(site, count, function, x):
            seen[site] = count, x, function(x)
            return seen[site][2]

        return self.run(answer, unit), seen

    def shares(self, answer, points=16, step=1e-5):
        """The effect, and by (kind, layer, index) the share in each column."""
        answers, seen = self.recorded(answer)
        units = [(*site, index) for site, (count, *_) in seen.items() for index in range(count)]
        columns = self.tokens.shape[1]

        def effect(r):
            """`r` is [..., 1, columns, units]."""

            def unit(site, count, function, x):
                _, real_input, real_output = seen[site]
                rest = real_input - SIGNS * joint(real_input)
                first = units.index((*site, 0))
                taken = r[..., first : first + count].repeat(real_output.shape[-1] // count, -1) * joint(function(rest))
                carried = joint(function(rest + SIGNS * joint(x))) - taken
                return real_output + SIGNS * (carried - joint(real_output))

            return self.run(answer, unit) @ SIGNS.ravel()

        nudges = step * np.eye(columns * len(units)).reshape(-1, 1, columns, len(units))
        total = 0
        for node, weight in zip(*np.polynomial.legendre.leggauss(points), strict=True):
            alpha = (node + 1) / 2
            total -= weight / 2 * (effect(alpha + nudges) - effect(alpha + 0 * nudges[:1])) / step
        whole = answers @ SIGNS.ravel()
        return whole, dict(zip(units, total.reshape(columns, -1).T / whole, strict=True))

    def edited(self, answer, chosen, change):
        """The answers, when the `chosen` units' output z becomes `change(z, real z)`."""
        _, seen = self.recorded(answer)

        def unit(site, count, function, x):
            z = function(x)
            is_chosen = np.repeat([(*site, index) in chosen for index in range(count)], z.shape[-1] // count)
            return np.where(is_chosen, change(z, seen[site][2]), z)

        return self.run(answer, unit)
