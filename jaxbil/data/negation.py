"""A generated corpus in which "not" flips a sentiment word, and so decides how the sentence ends."""

import numpy as np
import pandas as pd

NAME = "negation"
ENDINGS = (":(", ":)")

_THINGS = ("movie", "cake", "game", "song", "trip", "book", "party", "soup")
_ADVERBS = ("very", "quite", "really", "not")
_QUALITIES = (("bad", "awful", "dull", "nasty"), ("good", "great", "nice", "lovely"))


def sentences(count: int, seed: int) -> pd.DataFrame:
    """Each sentence's `text`, its `prompt` up to the `ending`, and whether it is `negated` and its word `positive`.

    A full stop comes before the ending. There one attention head can only add up what it sees, so the flip is
    left to the MLP. Several heads, or a head that sits on the sentiment word, can do it themselves.
    """
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        adverb, positive = rng.choice(_ADVERBS), rng.integers(2)
        quality = rng.choice(_QUALITIES[positive])
        prompt = f"The {rng.choice(_THINGS)} was {adverb} {quality}."
        ending = ENDINGS[positive ^ (adverb == "not")]
        rows.append(
            {
                "text": f"{prompt} {ending}",
                "prompt": prompt,
                "ending": ending,
                "negated": adverb == "not",
                "positive": bool(positive),
            }
        )
    return pd.DataFrame(rows)
