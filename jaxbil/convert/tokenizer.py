"""A transformer's tokenizer: the files beside its weights, or else the one that its config names."""

import dataclasses
import functools
from typing import Any

from jaxbil.convert.source import Source, check_contents, unreadable
from jaxbil.errors import CheckpointError, suggest
from jaxbil.lm.transformer import Transformer

# By the config's name: the Hub repo, and the token that ends a text and pads it.
_NAMED = {
    "ts-4096": ("tdooms/ts-tokenizer-4096", "[EOS]"),
    "mistral": ("mistral-community/Mixtral-8x22B-v0.1", "</s>"),
    "gpt2": ("openai-community/gpt2", "<|endoftext|>"),
}


@dataclasses.dataclass(frozen=True)
class LazyTokenizer:
    """Hashable, so that it can be a static part of the model's pytree."""

    beside: Source
    name: str | None

    def __call__(self) -> Any:
        return self._loaded

    @functools.cached_property
    def _loaded(self) -> Any:
        source = self.beside
        repo, end = _NAMED.get(self.name or "", (None, None))
        if source.find("tokenizer.json") is None:
            if self.name is None:
                raise CheckpointError(
                    f"{source} has no tokenizer.json. Put the tokenizer's files beside the weights, "
                    f"or pass tokenizer=NAME, one of {', '.join(_NAMED)}."
                )
            if repo is None:
                raise CheckpointError(
                    f"{source} has no tokenizer.json, and its tokenizer {self.name!r} is unknown. Put the tokenizer's "
                    f"files beside the weights, or pass tokenizer=NAME. {suggest(self.name, _NAMED)}"
                )
            source = Source.of(repo)
        path = source.require("tokenizer.json")
        check_contents(path)
        for optional in ("tokenizer_config.json", "special_tokens_map.json"):
            source.find(optional)  # fetches it into the same folder

        from transformers import PreTrainedTokenizerFast

        try:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(path.parent, local_files_only=True)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise unreadable(path, error) from error
        if tokenizer.eos_token is None and end in tokenizer.get_vocab():
            tokenizer.eos_token = end
        if tokenizer.eos_token is None and "<|endoftext|>" in tokenizer.get_vocab():
            tokenizer.bos_token = tokenizer.eos_token = "<|endoftext|>"  # GPT-2's files name neither
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"  # it needs no mask, since causal attention never looks right
        return tokenizer


def tokenizer_to_save(lm: Transformer) -> tuple[str | None, Any]:
    """The name in the model's config, and the tokenizer itself unless it is known by that name alone."""
    lazy = lm._tokenizer
    if not isinstance(lazy, LazyTokenizer):
        return None, lm.tokenizer
    return lazy.name, lm.tokenizer if lazy.beside.find("tokenizer.json") else None
