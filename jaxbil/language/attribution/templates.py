"""A template such as "It was {very|not} {good|bad}", and its two or four prompts as tokens that line up.

The prompts are numbered so that bit 0 says which word the first slot has, and bit 1 which the second has.

Their tokens stand in *columns*, and words of unequal length end in the same one. The shorter word fills its spare
columns with *copies* of its first token. A copy has that token's position and sees what it sees, so it has the same
activations, but no other token attends to it. Every prompt therefore gives exactly the model's own answer.
"""

import dataclasses
import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbil.errors import InputError
from jaxbil.language.text.tokens import spellings

Messages = Sequence[Mapping[str, str]]

_EXAMPLE = '"The movie was {very|not} {good|bad}, so I felt"'
_BRACES = re.compile(r"\\[{}|:]|\{((?:\\[{}]|[^{}])*)\}|[{}]")
_BAR = re.compile(r"(?<!\\)\|")
_ESCAPE = re.compile(r"\\([{}|:])")
_NAME = re.compile(r"([A-Za-z_]\w*):(?! )")
_MARK = re.compile("\ue000(\\d+)\ue001")  # stands for a place of a slot, in characters that are for private use
_END_OF_TEXT = "<|endoftext|>"


class _Place(NamedTuple):
    slot: int
    words: tuple[str, str]


class _Tokens(NamedTuple):
    """One prompt's tokens, and how many of them each segment has. Segments are the slots and the text around them."""

    ids: list[int]
    lengths: list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """The arrays are [prompts, columns].

    Attributes:
        text: as the user wrote it.
        prompts: as the model reads them.
        words: each slot's two, in its first place.
        is_real: false on the copies.
        slots: for each column, the slot that stands there, or -1.
    """

    text: str
    prompts: tuple[str, ...]
    words: tuple[tuple[str, str], ...]
    tokens: np.ndarray
    positions: np.ndarray
    is_real: np.ndarray
    slots: np.ndarray
    is_chat: bool = False

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @functools.cached_property
    def lengths_from(self) -> list[int]:
        """For each slot, the number of columns from the first that it changes."""
        lengths = []
        for slot in range(len(self.words)):
            others = np.arange(len(self.tokens)) ^ (1 << slot)
            arrays = np.stack([self.tokens, self.positions, self.is_real])
            lengths.append(int(np.maximum.accumulate((arrays != arrays[:, others]).any((0, 1))).sum()))
        return lengths

    @functools.cached_property
    def content(self) -> bytes:
        """The same for two templates that stand for the same prompts, in any order."""
        rows = (tokens[is_real].tolist() for tokens, is_real in zip(self.tokens, self.is_real, strict=True))
        return repr(sorted(rows)).encode()

    def labels(self, tokenizer: Any) -> list[str]:
        """Each column's tokens, as in " good| bad". Those of a slot are numbered if they recur."""
        columns = zip(self.tokens.T, self.is_real.T, strict=True)
        labels = ["|".join(spellings(tokenizer, dict.fromkeys(tokens[is_real]))) for tokens, is_real in columns]
        return [
            f"{label} #{labels[: column + 1].count(label)}" if slot >= 0 and labels.count(label) > 1 else label
            for column, (label, slot) in enumerate(zip(labels, self.slots, strict=True))
        ]


def is_chat_model(tokenizer: Any) -> bool:
    """Qwen's base models have a chat template too, but they end a text with a token that it never writes."""
    if not tokenizer.chat_template:
        return False
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    return tokenizer.eos_token != _END_OF_TEXT or _END_OF_TEXT in tokenizer.apply_chat_template(talk, tokenize=False)


def from_slots(template: str | Messages, tokenizer: Any, *, chat: bool) -> Template:
    """With `chat`, text is the user's message. `Messages` always go through the chat template."""
    chat = chat or not isinstance(template, str)
    messages = [{"role": "user", "content": template}] if isinstance(template, str) else template
    text = template if isinstance(template, str) else "\n".join(f"{m['role']}: {m['content']}" for m in messages)
    marked, places = _marked([message["content"] for message in messages])
    words = {place.slot: place.words for place in reversed(places)}

    def written(contents: Sequence[str]) -> str:
        filled = [{**message, "content": content} for message, content in zip(messages, contents, strict=True)]
        return _as_chat(filled, tokenizer) if chat else contents[0]

    prompts, by_segment = [], []
    for number in range(2 ** len(words)):
        chosen = [place.words[number >> place.slot & 1] for place in places]
        segments = _segments(written(marked), chosen)
        prompts.append(written(["".join(_segments(content, chosen)) for content in marked]))
        if prompts[-1] != "".join(segments):
            raise InputError("The chat template trims or changes a slot's words. Move their spaces out of the braces.")
        by_segment.append(segments)
    tokens = _by_segment(by_segment, tokenizer, chat)
    slots = [-1, *(slot for mark in _MARK.findall(written(marked)) for slot in (places[int(mark)].slot, -1))]
    aligned = _aligned(text, prompts, [words[slot] for slot in sorted(words)], tokens, slots, tokenizer)
    return dataclasses.replace(aligned, is_chat=chat)


def from_pair(first: str | Messages, second: str | Messages, tokenizer: Any, *, chat: bool) -> Template:
    """Two prompts as a template of one slot, which stands wherever their tokens differ."""
    chat = chat or not (isinstance(first, str) and isinstance(second, str))
    prompts = [_as_chat(prompt, tokenizer) if chat else str(prompt) for prompt in (first, second)]
    one, other = (_tokenized(prompt, tokenizer, chat)[0] for prompt in prompts)
    same, ones, others = zip(*_runs(one, other), strict=True)
    pieces = list(zip(map(tokenizer.decode, ones), map(tokenizer.decode, others), strict=True))
    if all(same):
        raise InputError("The clean and the corrupted prompt have the same tokens. Make them differ.")
    text = "".join(a if is_same else f"{{{a}|{b}}}" for is_same, (a, b) in zip(same, pieces, strict=True))
    tokens = [_Tokens(one, list(map(len, ones))), _Tokens(other, list(map(len, others)))]
    aligned = _aligned(text, prompts, [pieces[same.index(False)]], tokens, [-int(flag) for flag in same], tokenizer)
    return dataclasses.replace(aligned, is_chat=chat)


def _runs(one: list[int], other: list[int]) -> Iterator[tuple[bool, list[int], list[int]]]:
    """Stretches of two prompts, each with whether they are the same. Prompts of one length stay token by token."""
    if len(one) == len(other):
        for same, pairs in itertools.groupby(zip(one, other, strict=True), lambda pair: pair[0] == pair[1]):
            left, right = zip(*pairs, strict=True)
            yield same, list(left), list(right)
        return
    for tag, start, end, other_start, other_end in difflib.SequenceMatcher(None, one, other, False).get_opcodes():
        yield tag == "equal", one[start:end], other[other_start:other_end]


def _marked(contents: Sequence[str]) -> tuple[list[str], list[_Place]]:
    """The texts with a numbered mark in each place of a slot, and those places."""
    places: list[_Place] = []
    named: dict[str, _Place] = {}

    def mark(match: re.Match[str]) -> str:
        if match[0].startswith("\\"):
            return match[0][1]
        words = _BAR.split(match[1] or "")
        if len(words) == 1 and words[0] in named:
            places.append(named[words[0]])
        elif len(words) == 2:
            name = None if _NAME.match(words[1]) else _NAME.match(words[0])
            first, second = (_ESCAPE.sub(r"\1", word) for word in (words[0][name.end() if name else 0 :], words[1]))
            slot = named[name[1]].slot if name and name[1] in named else len({place.slot for place in places})
            places.append(_Place(slot, (first, second)))
            if name:
                named.setdefault(name[1], places[-1])
        else:
            raise InputError(
                f"{match[0]} is no slot. A slot has two words, as in {{very|not}}. To repeat one, name it first, as in "
                "{who:Tom|John} and then {who}. For a plain brace or bar, put a backslash before it."
            )
        return f"\ue000{len(places) - 1}\ue001"

    marked = [_BRACES.sub(mark, content) for content in contents]
    if not places:
        raise InputError(f"It has no slot. Put two words in braces, as in {_EXAMPLE}.")
    if (count := len({place.slot for place in places})) > 2:
        raise InputError(
            f"It has {count} slots, and may have one or two. Places that change together are one slot: give them one "
            "name, as in {who:Tom|Mary} and {who:he|she}."
        )
    return marked, places


def _segments(marked: str, chosen: Sequence[str]) -> list[str]:
    """Text and the `chosen` words in turn."""
    return [chosen[int(piece)] if index % 2 else piece for index, piece in enumerate(_MARK.split(marked))]


def _as_chat(messages: str | Messages, tokenizer: Any) -> str:
    """Up to where the assistant speaks next. A last message of the assistant's is continued."""
    if not tokenizer.chat_template:
        raise InputError("The model's tokenizer has no chat template. Give plain text, and leave out --chat.")
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    goes_on = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"The model's chat template refuses these messages: {error}") from error


def _tokenized(text: str, tokenizer: Any, chat: bool) -> tuple[list[int], list[tuple[int, int]]]:
    """The tokens, and the characters of each. Those that the tokenizer adds lie before the first character."""
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "verbose": False}
    found = tokenizer(text.encode(errors="replace").decode(), add_special_tokens=not chat, **options)
    ids, added = found["input_ids"], found["special_tokens_mask"]
    if all(added):
        raise InputError("One of its prompts is empty. Give each at least one token.")
    first = int(bool(added[0]) and ids[0] == ids[1])  # the text spells out the token that the tokenizer adds
    last = len(added) - added[::-1].index(0)  # some tokenizers close every text
    spans = [(-1, -1) if is_added else span for span, is_added in zip(found["offset_mapping"], added, strict=True)]
    return ids[first:last], spans[first:last]


def _by_segment(prompts: Sequence[Sequence[str]], tokenizer: Any, chat: bool) -> list[_Tokens]:
    """Each prompt is tokenized whole, from segments that are text and slots in turn.

    A segment of text keeps the tokens that it has in all prompts. Any other joins the slot that it owes its form to.
    """
    located = []
    for segments in prompts:
        ids, spans = _tokenized("".join(segments), tokenizer, chat)
        starts = np.cumsum([0, *map(len, segments[:-1])])
        homes = (np.searchsorted(starts, [start for start, _ in spans], "right") - 1).clip(0)
        located.append(
            [(token, home, start - starts[home]) for token, home, (start, _) in zip(ids, homes, spans, strict=True)]
        )
    shared = {token for token in set.intersection(*map(set, located)) if token[1] % 2 == 0}
    count = len(prompts[0])

    def home_of(token: tuple[int, int, int]) -> int:
        _, home, offset = token
        if home % 2 or token in shared:
            return home
        is_ending = home > 0 and not any(other[1] == home and other[2] < offset for other in shared)
        return (
            home - 1 if is_ending and not prompts[0][home][offset : offset + 1].isspace() else min(home + 1, count - 2)
        )

    found = []
    for tokens in located:
        lengths = np.bincount(np.maximum.accumulate(list(map(home_of, tokens))), minlength=count)
        found.append(_Tokens([token for token, *_ in tokens], lengths.tolist()))
    return found


def _aligned(
    text: str,
    prompts: Sequence[str],
    words: Sequence[tuple[str, str]],
    tokens: Sequence[_Tokens],
    slots: Sequence[int],
    tokenizer: Any,
) -> Template:
    widths = np.max([prompt.lengths for prompt in tokens], axis=0)
    positions, is_real = [], []
    for prompt in tokens:
        ends = np.cumsum(prompt.lengths)
        starts = np.repeat(ends - prompt.lengths, widths)
        at_the_end = np.concatenate([np.arange(end - width, end) for end, width in zip(ends, widths, strict=True)])
        is_empty = np.repeat(np.equal(prompt.lengths, 0), widths)  # an empty word copies the token before it
        positions.append(np.where(is_empty, starts - 1, np.maximum(at_the_end, starts)).clip(0))
        is_real.append(at_the_end >= starts)
    ids = np.array([np.take(prompt.ids, at) for prompt, at in zip(tokens, positions, strict=True)], np.int32)
    columns = np.repeat(slots, widths)
    template = Template(
        text, tuple(prompts), tuple(words), ids, np.array(positions, np.int32), np.array(is_real), columns
    )
    unknown = getattr(tokenizer.backend_tokenizer.model, "unk_token", tokenizer.unk_token)
    for slot, pair in enumerate(words):
        if all(prompt.ids == tokens[number ^ (1 << slot)].ids for number, prompt in enumerate(tokens)):
            raise InputError(f"{pair[0]!r} and {pair[1]!r} are the same tokens. Give a slot two different words.")
        if unknown in tokenizer.convert_ids_to_tokens(ids[:, columns == slot].ravel().tolist()):
            raise InputError(f"The tokenizer does not know {pair[0]!r} or {pair[1]!r}. Choose other words.")
    return template
