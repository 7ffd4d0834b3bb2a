"""A generated corpus in which "not" flips a sentiment word, and so decides how the sentence ends."""

import itertools

import numpy as np
import pandas as pd

NAME = "negation"
ENDINGS = (":(", ":)")

_THINGS = ("movie", "cake", "game", "song", "trip", "book", "party", "soup")
_ADVERBS = ("very", "quite", "really", "not")
_QUALITIES = (("bad", "awful", "dull", "nasty"), ("good", "great", "nice", "lovely"))
_THINGS_HELD_OUT = 2  # for each adverb with each quality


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
