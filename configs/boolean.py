"""Boolean nets: your own formula, or one of the paper's experiments. docs/boolean.md lists the keys."""

from jaxbil import BooleanConfig, ConfigError

PAPER_TOPICS = (
    "pairs", "pair_recovery", "embeddings", "and_or", "cnf", "emergence", "scaling", "width", "balance", "negated",
    "outputs", "consecutive",
)  # fmt: skip

VARIANTS: dict[str | None, BooleanConfig] = {
    None: BooleanConfig(),
    "quick": BooleanConfig(seeds=(0, 1), clauses=3, examples=4096, epochs=30, learning_rate=0.01),
    **{topic.replace("_", "-"): BooleanConfig.of_topic(topic) for topic in PAPER_TOPICS},
    "recovery": BooleanConfig(clauses=(2, 4, 8, 12, 16), seeds=range(100, 120)),
    "bilinear": BooleanConfig.of_topic("bilinear"),
    "cascade": BooleanConfig.of_topic("cascade"),
    "scaling-hadamard": BooleanConfig.of_topic("scaling").replace(embedding="hadamard"),
    "recovery-families": BooleanConfig(family=("mixed", "signed", "cnf"), clauses=(2, 4, 6, 8), seeds=range(25)),
    "recovery-curve": BooleanConfig(clauses=(24, 32, 48, 64), seeds=range(10)),
}


def get_config(variant: str | None = None) -> BooleanConfig:
    if variant not in VARIANTS:
        raise ConfigError(f"boolean.py has no variant {variant!r}. Choose from: {', '.join(filter(None, VARIANTS))}.")
    return VARIANTS[variant].replace()  # a copy, since a config can be assigned to
