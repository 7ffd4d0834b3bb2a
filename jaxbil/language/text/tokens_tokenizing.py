"""Text as tokens, with one BOS and one EOS token however the text spells them."""

from collections.abc import Iterable, Iterator
from typing import Any

_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1_000_000
_END_CHARACTERS = 200


def encoded(texts: Iterable[str], tokenizer: Any) -> Iterator[tuple[list[int], list[int]]]:
    """Each text's tokens, and which of them only frame it: its BOS token, and any that the tokenizer added."""
    for some in _in_groups(texts):
        rows = tokenizer(some, return_special_tokens_mask=True, verbose=False)
        for tokens, added in zip(rows["input_ids"], rows["special_tokens_mask"], strict=True):
            yield _framed_once(tokens, added, tokenizer.bos_token_id)


def token_ids(text: str, tokenizer: Any) -> list[int]:
    """One text's tokens, as `encoded` gives them."""
    tokens, _ = next(encoded([text], tokenizer))
    return tokens


class FrameWatch:
    """Notes whether any text that passes through it spells out a BOS or EOS token, so that `encoded` mends it."""

    def __init__(self, tokenizer: Any) -> None:
        self.seen = False
        self._tokenizer = tokenizer
        added = tokenizer.convert_ids_to_tokens(tokenizer("")["input_ids"])
        self._frames = tuple(filter(None, [*added, tokenizer.bos_token]))

    def watch(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            self.seen = self.seen or self._is_mended(text)
            yield text

    def _is_mended(self, text: str) -> bool:
        stripped = text.strip()
        if not (stripped.startswith(self._frames) or stripped.endswith(self._frames)):
            return False
        ends = f"{text[:_END_CHARACTERS]} {text[-_END_CHARACTERS:]}"
        plain = self._tokenizer(ends, return_special_tokens_mask=True, verbose=False)
        return next(encoded([ends], self._tokenizer)) != (plain["input_ids"], plain["special_tokens_mask"])


def _in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Enough texts to keep the tokenizer's threads busy, and few enough to bound its memory."""
    group: list[str] = []
    characters = 0
    for text in texts:
        group.append(text)
        characters += len(text)
        if len(group) == _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def _framed_once(tokens: list[int], added: list[int], bos: int | None) -> tuple[list[int], list[int]]:
    """A text may spell out the BOS or EOS token that the tokenizer adds. Then one of the two is enough."""
    if len(tokens) > 1 and added[0] and not added[1] and tokens[0] == tokens[1]:
        del tokens[1], added[1]
    if len(tokens) > 1 and added[-1] and not added[-2] and tokens[-1] == tokens[-2]:
        del tokens[-2], added[-2]
    if tokens and tokens[0] == bos:  # also where the tokenizer adds none
        added[0] = 1
    return tokens, added
