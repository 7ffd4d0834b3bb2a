"""A transformer's tokenizer: the files beside its weights, or else the one that its config names."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

from jaxbil.errors import CheckpointError, suggest
from jaxbil.storage.options import Options
from jaxbil.storage.source import Source, check_contents, unreadable

# By the config's name: the Hub repo, and the token that ends a text and pads it.
_NAMED = {
    "ts-4096": ("tdooms/ts-tokenizer-4096", "[EOS]"),
    "mistral": ("mistral-community/Mixtral-8x22B-v0.1", "</s>"),
    "gpt2": ("openai-community/gpt2", "<|endoftext|>"),
}
_LARGEST_FILE = 64 * 10**6
_LARGEST_CONFIG = 16 * 10**6  # it lists every added token


@dataclasses.dataclass(frozen=True)
class LazyTokenizer:
    """Hashable, so that it can be a static part of the model's pytree. `rows` are those of its embedding."""

    beside: Source
    name: str | None
    rows: int | None = None

    def __call__(self) -> Any:
        return self._loaded

    @functools.cached_property
    def _loaded(self) -> Any:
        return _load(*self._source_and_eos, self.rows)

    @functools.cached_property
    def _source_and_eos(self) -> tuple[Source, str | None]:
        """Kept even if loading fails, so that a Hub that is out of reach is waited for once."""
        repo, eos = _NAMED.get(self.name or "", (None, None))
        if self.beside.find("tokenizer.json"):
            return self.beside, eos
        if self.name is None:
            raise CheckpointError(
                f"{self.beside} has no tokenizer.json. Put the tokenizer's files beside the weights, "
                f"or pass tokenizer=NAME, one of {', '.join(_NAMED)}."
            )
        if repo is None:
            raise CheckpointError(
                f"{self.beside} has no tokenizer.json, and its tokenizer {self.name!r} is unknown. Put the tokenizer's "
                f"files beside the weights, or pass tokenizer=NAME. {suggest(self.name, _NAMED)}"
            )
        return Source.of(repo), eos


def _load(source: Source, eos: str | None, rows: int | None) -> Any:
    """`eos` ends a text if the files name no token that does."""
    path = source.require("tokenizer.json")
    check_contents(path, _LARGEST_FILE)
    config = _optional_config(source, "tokenizer_config.json")
    _optional_config(source, "special_tokens_map.json")
    source.has("chat_template.jinja")  # fetches it to where transformers will look
    if (added := path.with_name("added_tokens.json")).is_file():
        check_contents(added, _LARGEST_CONFIG)

    from transformers import PreTrainedTokenizerFast

    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(path.parent, local_files_only=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise unreadable(path, error) from error
    if tokenizer.eos_token is None and eos in tokenizer.get_vocab():
        tokenizer.eos_token = eos
    if tokenizer.eos_token is None and "<|endoftext|>" in tokenizer.get_vocab():
        tokenizer.bos_token = tokenizer.eos_token = "<|endoftext|>"  # GPT-2's files name neither
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"  # it needs no mask, since causal attention never looks right
    _set_bos_and_eos(tokenizer, config)
    _set_prefix_space(tokenizer.backend_tokenizer, config)
    if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None  # left on from training, it splits words at random
    if rows is not None:
        _require_rows(tokenizer, path, rows)
    return tokenizer


def _optional_config(source: Source, name: str) -> Options:
    """Also fetches it into the folder where transformers will look."""
    path = source.find(name)
    return Options(Path(name), {}) if path is None else Options.load(path, _LARGEST_CONFIG)


def _set_bos_and_eos(tokenizer: Any, config: Options) -> None:
    """Apply `add_bos_token` and `add_eos_token`, which transformers 4 obeyed, and 5 drops beside a tokenizer.json."""
    from tokenizers.processors import TemplateProcessing

    # Only these classes took a token out of the template, so that a false never cost Llama 3 its BOS.
    may_remove = config.get("tokenizer_class", str, "").startswith(("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere"))
    probe = tokenizer(f"{tokenizer.convert_ids_to_tokens(0)} a", return_special_tokens_mask=True)
    added = [*probe["special_tokens_mask"], 0]
    before = probe["input_ids"][: added.index(0)]
    present = {"bos": before, "eos": list(itertools.compress(probe["input_ids"], added))[len(before) :]}
    wanted = dict(present)
    for end in present:
        flag = config.get(f"add_{end}_token", bool, None)
        token = getattr(tokenizer, f"{end}_token_id")
        if flag and not present[end]:
            if token is None:
                raise CheckpointError(f"{config.path} sets add_{end}_token, but has no {end}_token. Name it there.")
            wanted[end] = [token]
        elif flag is False and may_remove:
            wanted[end] = [other for other in present[end] if token not in (None, other)]
    if wanted != present:
        # In the template, they are saved with the tokenizer, and hold for every library that reads it.
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if wanted.get(piece, True)],
            pair=[piece for piece in ("bos", "$A", "eos", "bos", "$B:1", "eos") if wanted.get(piece, True)],
            special_tokens=[
                {"id": end, "ids": ids, "tokens": tokenizer.convert_ids_to_tokens(ids)} for end, ids in wanted.items()
            ],
        )


def _set_prefix_space(backend: Any, config: Options) -> None:
    """Apply `add_prefix_space` where the model's own class in transformers does."""
    from tokenizers import normalizers, pre_tokenizers

    wanted = config.get("add_prefix_space", bool, None)
    step = backend.pre_tokenizer
    if wanted is None:
        return
    if isinstance(step, pre_tokenizers.ByteLevel):
        step.add_prefix_space = wanted
    elif config.get("tokenizer_class", str, "").startswith("Llama"):
        if isinstance(step, pre_tokenizers.Metaspace) and wanted == (step.prepend_scheme == "never"):
            step.prepend_scheme = "first" if wanted else "never"
        if isinstance(backend.normalizer, normalizers.Sequence) and not wanted:
            parts: Any = backend.normalizer  # its stub does not say that it is a sequence
            kept = [part for part in parts if not isinstance(part, normalizers.Prepend)]
            backend.normalizer = normalizers.Sequence(kept)


def _require_rows(tokenizer: Any, path: Path, rows: int) -> None:
    """Added tokens may lack a row, as Gemma 3's for images does, unless every text gets them."""
    ordinary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values()
    highest = max(itertools.chain(ordinary, tokenizer("")["input_ids"]), default=0)
    if highest >= rows:
        raise CheckpointError(
            f"{path} has tokens up to {highest}, but the model embeds only {rows}. Use the model's own tokenizer."
        )
    if (tokenizer.pad_token_id or 0) >= rows:
        tokenizer.pad_token = tokenizer.eos_token
