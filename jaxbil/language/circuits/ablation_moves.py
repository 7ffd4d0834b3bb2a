"""The next tokens whose probability an edit moves most, as columns of the table of its effects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbil.language.text.tokens import spellings

WAYS = {"rose": +1, "fell": -1}
LISTED = 5  # tokens each way
LARGEST_MOVE = "largest_move"

_ROUNDING = 1e-6  # a smaller change of a probability may be float32's


class Move(NamedTuple):
    """A next token's mean probability on the active tokens, before and after an edit."""

    token: str
    before: float
    after: float


_NO_MOVE = Move("", np.nan, np.nan)


def most_moved(tokenizer: Any, before: np.ndarray, after: np.ndarray) -> dict[str, tuple[int, str]]:
    """By its place, such as "rose_1", each token's number and spelling. Fewer than `LISTED` may have moved."""
    moved = {}
    for way, sign in WAYS.items():
        gains = sign * (after - before)
        tokens = [int(token) for token in np.argsort(-gains, kind="stable")[:LISTED] if gains[token] > _ROUNDING]
        for place, token, spelling in zip(places(way), tokens, spellings(tokenizer, tokens), strict=False):
            # Part of a character, or a row that only pads the vocabulary, has no spelling to tell it by.
            moved[place] = (token, spelling if spelling.strip("\0\ufffd") else f"<token {token}>")
    return moved


def columns(moved: Mapping[str, tuple[int, str]], before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """What one edit does to those tokens, and the most that it does to any."""
    cells: dict[str, Any] = {LARGEST_MOVE: np.abs(after - before).max()}
    for way in WAYS:
        for place in places(way):
            move = _NO_MOVE
            if place in moved:
                token, spelling = moved[place]
                move = Move(spelling, before[token], after[token])
            cells.update({f"{place}_{field}": value for field, value in move._asdict().items()})
    return cells


def apart(effects: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table of effects without these columns, and they alone. Users average the first, so it holds no tokens."""
    names = [LARGEST_MOVE, *(f"{place}_{field}" for way in WAYS for place in places(way) for field in Move._fields)]
    return effects.drop(columns=names), effects[names]


def places(way: str) -> list[str]:
    return [f"{way}_{number + 1}" for number in range(LISTED)]
