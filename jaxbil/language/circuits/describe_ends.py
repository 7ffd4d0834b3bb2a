"""The tokens and passages at both ends of each direction's signals, spelt out for the record."""

from typing import Any

import numpy as np
import pandas as pd

from jaxbil.language.circuits.record import SpeltEnds
from jaxbil.language.circuits.tally_ends import ENDS, Ends
from jaxbil.language.circuits.tally_examples import BEFORE, NO_TOKEN
from jaxbil.language.text.tokens import spellings

_PASSAGES = 4
_KEYS = ["feature", "signal", "end"]
_COLUMNS = [*_KEYS, "value", "before", "word", "after"]


def spelt_ends(ends: Ends, tokenizer: Any) -> SpeltEnds:
    tokens = ends.tokens()
    tokens["word"] = pd.Series(spellings(tokenizer, tokens["token"]), dtype=str)

    def spelt(some: np.ndarray) -> str:
        return "".join(spellings(tokenizer, some[some != NO_TOKEN]))

    shape = (*ends.centre.shape, len(ENDS), -1)
    distances = ends.contexts.score.reshape(shape)
    windows = ends.contexts.tokens.reshape(*distances.shape, -1)
    rows = []
    for feature, signal, end, place in np.argwhere(distances > 0):
        distance = distances[feature, signal, end, place] * (-1) ** end
        value = ends.centre[feature, signal] + distance - ends.mean[feature, signal]
        parts = np.split(windows[feature, signal, end, place], [BEFORE, BEFORE + 1])
        rows.append((feature, signal, ENDS[end], value, *map(spelt, parts)))
    passages = pd.DataFrame(rows, columns=_COLUMNS).drop_duplicates([*_KEYS, "before", "word"])
    return SpeltEnds(tokens, passages.groupby(_KEYS).head(_PASSAGES).reset_index(drop=True))
