"""Fingerprints of models. Stored runs are matched by them, so one that has been released must never change."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

# The fields of each config in format 1. Any other field counts only where it departs from its default.
_FORMAT_1_FIELDS = {
    "TransformerConfig": (
        "n_layer", "n_head", "n_ctx", "d_model", "d_hidden", "n_vocab", "bilinear", "gate", "bias", "normalization",
        "scale_attn",
    ),
    "SAEConfig": (
        "activation", "k", "center", "normalize", "bilinear", "passthrough", "transcoder", "point", "layer",
    ),
}  # fmt: skip


def fingerprint(weights: Mapping[str, Any], settings: object = "") -> str:
    """A SHA-256 of the arrays, and of the `settings`: a model's config, or anything with a stable `str`."""
    digest = hashlib.sha256(_as_text(settings).encode())
    for name in sorted(weights):
        digest.update(np.ravel(np.asarray(weights[name])).view(np.uint8).data)
    return digest.hexdigest()


def _as_text(settings: Any) -> str:
    if not dataclasses.is_dataclass(settings):
        return str(settings)
    kind = type(settings).__name__
    always = _FORMAT_1_FIELDS.get(kind, ())
    later = [field for field in dataclasses.fields(settings) if field.name not in always and field.compare]
    changed = sorted(field.name for field in later if getattr(settings, field.name) != _default(field))
    values = ", ".join(f"{name}={getattr(settings, name)!r}" for name in (*always, *changed))
    return f"{kind}({values})"


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
