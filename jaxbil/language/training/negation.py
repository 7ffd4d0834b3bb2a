"""On the generated corpus the truth is known: is there a product of "not" and sentiment, and does it matter?"""

import dataclasses
import itertools

import numpy as np
import pandas as pd

from jaxbil.language import words
from jaxbil.language.circuits import edits
from jaxbil.language.circuits.prompts import at_last_word
from jaxbil.language.circuits.search import products
from jaxbil.language.circuits.site import Site
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.saes.sae import SAE

NAME = "negation"
ENDINGS = (":(", ":)")

_THINGS = ("movie", "cake", "game", "song", "trip", "book", "party", "soup")
_ADVERBS = ("very", "quite", "really", "not")
_QUALITIES = (("bad", "awful", "dull", "nasty"), ("good", "great", "nice", "lovely"))
_THINGS_HELD_OUT = 2  # for each adverb with each quality

_SENTENCES = 400
_SEARCH_SEED = 2
_CONTROLS = 5
_FOUND = 2

NO_EDIT = "none"
PRODUCT = "the product of negation and sentiment"
RANDOM_PRODUCT = "the product of two random directions"
_FIRST_EDITS = (NO_EDIT, PRODUCT, *[RANDOM_PRODUCT] * _CONTROLS)


def sentences(count: int, seed: int) -> pd.DataFrame:
    """Random ones of those that may be trained on."""
    table = _all_sentences()
    allowed = table[~table["held_out"]]
    return allowed.iloc[np.random.default_rng(seed).integers(len(allowed), size=count)].reset_index(drop=True)


def held_out() -> pd.DataFrame:
    """The other quarter, each once."""
    table = _all_sentences()
    return table[table["held_out"]].reset_index(drop=True)


def _all_sentences() -> pd.DataFrame:
    """Each sentence's `text`, its `prompt` up to the `ending`, and whether it is `negated` and its word `positive`.

    A full stop comes before the ending. There one attention head can only add up what it sees, so the flip is
    left to the MLP. Several heads, or a head that sits on the sentiment word, can do it themselves.
    """
    rng = np.random.default_rng(0)
    rows = []
    for adverb, positive in itertools.product(_ADVERBS, (False, True)):
        ending = ENDINGS[positive ^ (adverb == "not")]
        for quality in _QUALITIES[positive]:
            for place, thing in enumerate(rng.permutation(_THINGS)):
                prompt = f"The {thing} was {adverb} {quality}."
                rows.append((f"{prompt} {ending}", prompt, ending, adverb == "not", positive, place < _THINGS_HELD_OUT))
    return pd.DataFrame(rows, columns=["text", "prompt", "ending", "negated", "positive", "held_out"])


@dataclasses.dataclass(frozen=True)
class NegationCheck:
    """The features that compute the product, and what removing it does.

    Attributes:
        found: the features with the largest product of the two directions, of those active before the ending.
        edited: those of them whose eigenpairs can be removed.
        negated, plain: after each edit, the share of such held-out sentences whose ending is still right.
    """

    found: np.ndarray
    edited: np.ndarray
    negated: np.ndarray
    plain: np.ndarray

    def table(self) -> pd.DataFrame:
        edits = [*_FIRST_EDITS, *(f"the top two eigenpairs of feature {feature}" for feature in self.edited)]
        return pd.DataFrame({"edit": edits, "negated": self.negated, "plain": self.plain})

    def row(self) -> dict[str, float]:
        """Its columns of runs.csv."""
        place = _FIRST_EDITS.index(PRODUCT)
        return {"negated_after_ablation": self.negated[place], "plain_after_ablation": self.plain[place]}


def check_negation(site: Site, sae: SAE) -> NegationCheck:
    table = sentences(_SENTENCES, _SEARCH_SEED)
    prompts = table["prompt"].tolist()
    mlp_in = pd.DataFrame(at_last_word(site.lm, prompts, "mlp-in", site.layer))
    bad, good, not_bad, not_good = mlp_in.groupby([table["negated"], table["positive"]]).mean().to_numpy()
    neutral = (good + bad) / 2
    negating = (not_good + not_bad) / 2 - neutral
    sentiment = (good - bad + not_good - not_bad) / 4

    mlp_out = at_last_word(site.lm, prompts, "mlp-out", site.layer)
    fired = np.asarray(sae.encode(mlp_out)).max(0) > 0
    ranked = products(site.form, negating, sentiment)["feature"].to_numpy()
    found = ranked[fired[ranked]][:_FOUND]
    edited = [feature for feature in found.tolist() if edits.can_edit(site, feature)]

    random_pairs = np.random.default_rng(0).standard_normal((_CONTROLS, 2, len(neutral)))
    shares = [_right_endings(site.lm)]
    for first, second in [(negating, sentiment), *random_pairs]:
        shares.append(_right_endings(edits.applied(site, edits.removing_product(site, first, second, [neutral]))))
    for feature in edited:
        [edit] = edits.scaling_pairs(site, feature, pairs=2, scale=0.0)
        shares.append(_right_endings(edits.applied(site, edit)))
    negated, plain = np.transpose(shares)
    return NegationCheck(found, np.array(edited, np.int64), negated, plain)


def _right_endings(lm: Transformer) -> tuple[float, float]:
    """Their share among the negated held-out sentences, and among the others."""
    table = held_out()
    last = at_last_word(lm, table["prompt"].tolist(), "resid-post", lm.config.n_layer - 1)
    first_ending, second_ending = ENDINGS
    prefers_second = last @ words.unembedding(lm, second_ending, first_ending) > 0
    right = table["ending"] == np.where(prefers_second, second_ending, first_ending)
    return right[table["negated"]].mean(), right[~table["negated"]].mean()
