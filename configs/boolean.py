"""Boolean nets: your own formula, or one of the paper's experiments. docs/boolean.md lists the keys."""

from typing import Any

from jaxbil import BooleanConfig, ConfigError

PAPER_TOPICS = (
    "pairs", "pair_recovery", "embeddings", "and_or", "cnf", "emergence", "scaling", "width", "balance", "negated",
    "outputs", "consecutive",
)  # fmt: skip

# A variant with a topic starts from that topic's protocol.
VARIANTS: dict[str | None, dict[str, Any]] = {
    None: {},
    "quick": {"seeds": (0, 1), "clauses": 3, "examples": 4096, "epochs": 30, "learning_rate": 0.01},
    **{topic.replace("_", "-"): {"topic": topic} for topic in PAPER_TOPICS},
    "recovery": {"clauses": (2, 4, 8, 12, 16), "seeds": range(100, 120)},
    "bilinear": {"topic": "bilinear"},
    "cascade": {"topic": "cascade"},
    "scaling-hadamard": {"topic": "scaling", "embedding": "hadamard"},
    "recovery-families": {"family": ("mixed", "signed", "cnf"), "clauses": (2, 4, 6, 8), "seeds": range(25)},
    "recovery-curve": {"clauses": (24, 32, 48, 64), "seeds": range(10)},
}


def get_config(variant: str | None = None) -> BooleanConfig:
    if variant not in VARIANTS:
        raise ConfigError(f"boolean.py has no variant {variant!r}. Choose from: {', '.join(filter(None, VARIANTS))}.")
    values = VARIANTS[variant]
    start = BooleanConfig.of_topic(values["topic"]) if "topic" in values else BooleanConfig()
    return start.replace(**values)
