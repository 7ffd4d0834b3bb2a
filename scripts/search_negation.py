"""Search a language model's layers for an MLP that multiplies negation by sentiment, and test it on other prompts.

    jaxbil quadratic HuggingFaceTB/SmolLM2-135M --text stories.jsonl --out runs/smol
    python scripts/search_negation.py runs/smol

Each prompt says that a thing was "very" or "not" good or bad, and asks for a feeling. The model's answer is the logit
of " happy" less that of " sad". If it only added up the two words, "not" would shift the answer equally for good and
bad things. The `flip` is the part that such a sum cannot give.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import pandas as pd
from jax import Array

import jaxbil
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.outliers import sparing_outliers

TEMPLATE = "The {thing} was {adverb} {word}, so I felt"
TOKENS_AFTER_THE_WORD = 4
ANSWERS = (" happy", " sad")
ADVERBS = ("very", "not")
CONTROLS = 20

# No thing or word of the test is among those that choose the layer and the directions.
CHOOSING = (
    ("movie", "food", "game", "party"),
    (("good", "bad"), ("nice", "awful"), ("fun", "boring"), ("great", "poor"), ("pleasant", "nasty")),
)
TESTING = (
    ("book", "trip", "show", "meal"),
    (
        ("wonderful", "terrible"),
        ("enjoyable", "dull"),
        ("lovely", "horrible"),
        ("exciting", "disappointing"),
        ("beautiful", "ugly"),
        ("amazing", "dreadful"),
    ),
)


@dataclasses.dataclass(frozen=True)
class Design:
    """One MLP's mean input at the sentiment word, split as in a two-by-two experiment."""

    mean: np.ndarray
    negation: np.ndarray
    sentiment: np.ndarray
    joint: np.ndarray  # what earlier layers have made of the two words together

    @classmethod
    def of(cls, values: np.ndarray) -> "Design":
        """`values` is [cases, adverbs, sentiments, width]."""
        (very_good, very_bad), (not_good, not_bad) = values.mean(0, np.float64)
        return cls(
            mean=(very_good + very_bad + not_good + not_bad) / 4,
            negation=(not_good + not_bad - very_good - very_bad) / 2,
            sentiment=(very_bad + not_bad - very_good - not_good) / 2,
            joint=not_bad - not_good - very_bad + very_good,
        )


def prompts(lm: Transformer, things: Sequence[str], pairs: Sequence[tuple[str, str]]) -> np.ndarray:
    """[cases, adverbs, sentiments, tokens]."""
    texts = [
        TEMPLATE.format(thing=thing, adverb=adverb, word=word)
        for thing, pair, adverb in itertools.product(things, pairs, ADVERBS)
        for word in pair
    ]
    rows = lm.tokenizer(texts)["input_ids"]
    if len(set(map(len, rows))) > 1:
        raise SystemExit("This model splits some of the prompts' words into several tokens. Choose other words.")
    return np.reshape(rows, (-1, 2, 2, len(rows[0])))


def at_the_word(lm: Transformer, tokens: np.ndarray, point: str, layer: int) -> np.ndarray:
    values = lm.activations(tokens.reshape(-1, tokens.shape[-1]), point, layer)
    return np.asarray(values)[:, -1 - TOKENS_AFTER_THE_WORD].reshape(*tokens.shape[:3], -1)


def answers(lm: Transformer, tokens: np.ndarray) -> np.ndarray:
    """[cases, adverbs, sentiments]."""
    happy, sad = (lm.tokenizer(word, add_special_tokens=False)["input_ids"][0] for word in ANSWERS)
    logits = lm(tokens.reshape(-1, tokens.shape[-1]))[:, -1]
    return np.asarray(logits[:, happy] - logits[:, sad]).reshape(tokens.shape[:3])


def flips(lm: Transformer, tokens: np.ndarray) -> np.ndarray:
    """For each case, how much less a good word raises the answer over a bad one after "not" than after "very"."""
    plain, negated = -np.diff(answers(lm, tokens))[..., 0].T
    return plain - negated


class Layer:
    """One MLP's product of negation and sentiment, read from its fit, and the edits that test it."""

    def __init__(self, lm: Transformer, run: str, layer: int, choosing: np.ndarray) -> None:
        self.layer = layer
        self.fit = jaxbil.load_quadratic(run, layer, lm)
        self.design = Design.of(at_the_word(lm, choosing, "mlp-in", layer))
        self._inputs = np.asarray(lm.activations(choosing, "mlp-in", layer))[..., 1:, :]
        self._circuits = self._circuits_of(lm)
        self.product = self._product(self.design.negation, self.design.sentiment)
        self._readers = self._readers_of(self.design.negation, self.design.sentiment)

    def without_product(self, lm: Transformer) -> Transformer:
        design = self.design
        return self._circuits_of(lm).without_product(design.negation, design.sentiment, [design.mean, design.joint])

    def random_inputs(self, lm: Transformer, rng: np.random.Generator) -> Transformer:
        """Removes the product of two random input directions, scaled up to the size of the true edit."""
        a, b = rng.standard_normal((2, len(self.product)))
        return self._equally_large(lm, self._readers_of(a, b), self._product(a, b))

    def random_output(self, lm: Transformer, rng: np.random.Generator) -> Transformer:
        """Changes each token's output by as much as the true edit does, but in a random direction."""
        return self._equally_large(lm, self._readers, rng.standard_normal(len(self.product)))

    def _equally_large(self, lm: Transformer, readers: np.ndarray, product: np.ndarray) -> Transformer:
        scale = self._size(self._readers, self.product) / self._size(readers, product)
        change = jax.tree_util.Partial(_subtract_product, readers, scale * product)
        after_mlp = parts_of(lm).block(self.layer).after_mlp
        edit = sparing_outliers("mlp-raw", change, self.fit._approximation.limits, after_mlp)  # as the true edit does
        return lm.with_edit(edit.point, self.layer, edit.change, first_token=edit.first_token)

    def _size(self, readers: np.ndarray, product: np.ndarray) -> float:
        """Of the change to the MLP's output, over all tokens of the choosing prompts."""
        return float(np.linalg.norm((self._inputs @ readers.T).prod(-1)) * np.linalg.norm(product))

    def _readers_of(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The rows that give an input's coordinates along `a` and `b`, as `without_product` defines them."""
        return np.linalg.pinv([a, b, self.design.mean, self.design.joint]).T[:2]

    def _product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._circuits.products(a, b).sort_values("feature")["product"].to_numpy()

    def _circuits_of(self, lm: Transformer) -> jaxbil.Circuits:
        return jaxbil.Circuits(lm, self.layer, directions=np.eye(lm.config.d_model), fit=self.fit)


def _subtract_product(readers: Array, product: Array, value: Array, earlier: Mapping[str, Array]) -> Array:
    coordinates = earlier["mlp-in"] @ readers.T
    return value - coordinates.prod(-1, keepdims=True) * product


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def test(lm: Transformer, layers: Sequence[Layer], testing: np.ndarray) -> None:
    """Edit all of those layers at once, and then do the same with each kind of control."""
    real = flips(lm, testing)

    def changes(edit: str, *rng: np.random.Generator) -> np.ndarray:
        edited = lm
        for layer in layers:
            edited = getattr(layer, edit)(edited, *rng)
        return flips(edited, testing) - real

    # The cases of one pair of words are alike, so the pairs are what the standard error counts.
    by_pair = changes("without_product").reshape(-1, len(TESTING[1])).mean(0)
    error = by_pair.std(ddof=1) / np.sqrt(len(by_pair))
    share = by_pair.mean() / real.mean()
    print(f"  Removing the product changes the flip by {by_pair.mean():+.3f} ± {error:.3f}, or {share:+.1%}")
    print(f"  It falls for {(by_pair < 0).sum()} of {len(by_pair)} pairs of words")
    for control in ("random_inputs", "random_output"):
        means = [changes(control, np.random.default_rng(seed)).mean() for seed in range(CONTROLS)]
        print(f"  {CONTROLS} controls, {control.replace('_', ' ')}: {min(means):+.3f} to {max(means):+.3f}", flush=True)


def describe(lm: Transformer, layer: Layer, testing: np.ndarray) -> None:
    real = Design.of(at_the_word(lm, testing, "mlp-raw", layer.layer)).joint
    joint_input = Design.of(at_the_word(lm, testing, "mlp-in", layer.layer)).joint
    linear = np.asarray(layer.fit.linear.weight) @ joint_input
    print(f"  The cosine of the fit's product with the real MLP's joint term is {_cosine(layer.product, real):.2f}")
    print(f"  That of the best linear map's joint term is {_cosine(linear, real):.2f}")
    x = at_the_word(lm, testing, "mlp-in", layer.layer).reshape(-1, len(real))
    y = at_the_word(lm, testing, "mlp-raw", layer.layer).reshape(x.shape)
    for name, stand_in in (("fit", layer.fit.form), ("best linear map", layer.fit.linear)):
        unexplained = np.mean((np.asarray(stand_in(x)) - y) ** 2) / y.var(0).mean()
        print(f"  The {name} misses {unexplained:.2f} of the variance among the test's sentiment words")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run of `jaxbil quadratic` with every layer")
    run = parser.parse_args().run
    lm = jaxbil.load_transformer(jaxbil.load_runs(run).config["model"])
    choosing = prompts(lm, *CHOOSING)
    testing = prompts(lm, *TESTING)
    for name, tokens in (("choosing", choosing), ("test", testing)):
        table = pd.DataFrame(answers(lm, tokens).mean(0), ADVERBS, ["good", "bad"]).round(2)
        print(f"\nMean answers to {tokens[..., 0].size} {name} prompts, with a flip of {flips(lm, tokens).mean():.3f}")
        print(table)

    real = flips(lm, choosing).mean()
    layers = [Layer(lm, run, layer, choosing) for layer in range(lm.config.n_layer)]
    changes = pd.Series([flips(layer.without_product(lm), choosing).mean() - real for layer in layers])
    print(f"\nThe change in the choosing prompts' flip without each layer's product\n{changes.round(3).to_string()}")
    best = layers[changes.argmin()]
    print(f"\nLayer {best.layer}, on the test prompts")
    describe(lm, best, testing)
    test(lm, [best], testing)
    print("\nAll layers together, on the test prompts")
    test(lm, layers, testing)


if __name__ == "__main__":
    main()
