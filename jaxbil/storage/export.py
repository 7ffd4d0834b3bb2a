"""A model laid out as another library stores it, ready to be written."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`tensors` have that library's names and orientations, and `config` its keys."""

    tensors: Mapping[str, Any]
    config: dict[str, Any] | None = None
    weights_file: str = "model.safetensors"
    config_file: str = "config.json"
    tokenizer: Any = None
