"""The settings of a Boolean sweep. docs/boolean.md describes the keys."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from jaxbil.experiments.config import Axis, Seeds, Settings

Family = Literal[
    "random", "negated", "mixed", "signed", "cnf", "disjoint", "pairs", "cnf_pairs", "or", "consecutive", "two_level"
]
Topic = Literal[
    "recovery", "pairs", "pair_recovery", "embeddings", "emergence", "scaling", "width", "balance", "negated",
    "outputs", "and_or", "cnf", "consecutive", "bilinear", "cascade",
]  # fmt: skip


class BooleanConfig(Settings):
    """A net is trained for each seed and each combination of the listed values, on its own formula and data.

    With `formula`, every net learns that one, and `family` and `clauses` are not used.
    """

    formula: str | None = None
    family: Axis[Family] = ("random",)
    clauses: Axis[PositiveInt] = (8,)
    inputs: Annotated[int, Field(ge=1, le=4096)] | None = None
    outputs: Axis[Annotated[int, Field(ge=1, le=4)]] = (1,)
    sampler: Literal["general", "paper", "sparse", "consecutive", "rare", "dense"] | None = None
    examples: Axis[PositiveInt] = (20_000,)
    positives: Axis[Annotated[float, Field(gt=0, lt=1)]] = (0.5,)
    model: Axis[Literal["relu", "bilinear", "deep"]] = ("relu",)
    hidden: Axis[PositiveInt] = (32,)
    embedding: Axis[Literal["identity", "hadamard", "random"]] = ("identity",)
    seeds: Seeds = (0, 1, 2, 3)
    epochs: PositiveInt = 100
    patience: PositiveInt | None = 10
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 3e-3
    mixed_precision: bool = False
    topic: Topic = "recovery"
