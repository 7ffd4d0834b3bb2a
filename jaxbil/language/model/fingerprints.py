"""How a run or a fit knows its model again. These values are stored, so they must never change."""

import json
from typing import Any

from jaxbil.language.model.transformer import Transformer
from jaxbil.storage.identity import fingerprint

TOKENIZING = "tokenizing_fingerprint"


def weights_fingerprint(lm: Transformer) -> str:
    return fingerprint(lm.weights(), lm.config)


def model_fingerprints(lm: Transformer) -> dict[str, Any]:
    """`mixed_precision` does nothing on some devices, so its value alone would let a resumed run mix both types."""
    products = {"products_in_bfloat16": lm.in_bfloat16}
    return {"weights_fingerprint": weights_fingerprint(lm), **tokenizer_fingerprints(lm.tokenizer), **products}


def tokenizer_fingerprints(tokenizer: Any) -> dict[str, str]:
    """Of the vocabulary, and of all the rules by which text becomes tokens and tokens text."""

    def without_unset(settings: dict[str, Any]) -> dict[str, Any]:
        """Or a library that gains an option would change the fingerprint."""
        return {key: value for key, value in settings.items() if value is not None and value is not False}

    rules = json.loads(tokenizer.backend_tokenizer.to_str(), object_hook=without_unset)
    for of_the_last_call in ("truncation", "padding"):
        rules.pop(of_the_last_call, None)
    rules["framing"] = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.split_special_tokens]
    return {
        "tokenizer_fingerprint": fingerprint({}, sorted(tokenizer.get_vocab().items())),
        TOKENIZING: fingerprint({}, json.dumps(rules, sort_keys=True)),
    }
