"""Boolean nets: your own formula, or one of the paper's experiments. docs/boolean.md lists the keys."""

from collections.abc import Mapping
from typing import Any

from jaxbil import BooleanConfig, ConfigError
from jaxbil.boolean.study.topics import TOPICS


def _grid_of(protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Left unset, these two keys follow the topic, as released commands that change the topic expect."""
    return {key: value for key, value in protocol.items() if key not in ("wide_biases", "track_emergence")}


# Each of the paper's experiments keeps its protocol beside its claims, in TOPICS.
VARIANTS: dict[str | None, dict[str, Any]] = {
    None: {},
    "quick": {"seeds": (0, 1), "clauses": 3, "examples": 4096, "epochs": 30, "learning_rate": 0.01},
    **{name.replace("_", "-"): {**_grid_of(topic.protocol), "topic": name} for name, topic in TOPICS.items()},
    "scaling-hadamard": {**TOPICS["scaling"].protocol, "topic": "scaling", "embedding": "hadamard"},
    "recovery": {"clauses": (2, 4, 8, 12, 16), "seeds": range(100, 120)},
    "recovery-families": {"family": ("mixed", "signed", "cnf"), "clauses": (2, 4, 6, 8), "seeds": range(25)},
    "recovery-curve": {"clauses": (24, 32, 48, 64), "seeds": range(10)},
}


def get_config(variant: str | None = None) -> BooleanConfig:
    if variant not in VARIANTS:
        raise ConfigError(f"boolean.py has no variant {variant!r}. Choose from: {', '.join(filter(None, VARIANTS))}.")
    return BooleanConfig(**VARIANTS[variant])
