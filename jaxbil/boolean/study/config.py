"""The settings of a Boolean sweep. docs/boolean.md describes the keys."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxbil.boolean.parsing import MOST_VARIABLES
from jaxbil.boolean.study.topics import TOPICS
from jaxbil.study.config import Axis, Seeds, Settings

Family = Literal[
    "random", "negated", "mixed", "signed", "cnf", "disjoint", "pairs", "cnf_pairs", "or", "consecutive", "two_level"
]
TopicName = Literal[
    "recovery", "pairs", "pair_recovery", "embeddings", "emergence", "scaling", "width", "balance", "negated",
    "outputs", "and_or", "cnf", "consecutive", "bilinear", "cascade",
]  # fmt: skip

AXES = ("family", "clauses", "outputs", "examples", "positives", "model", "hidden", "embedding")


class BooleanConfig(Settings):
    """A net is trained for each seed and each combination of the listed values, on its own formula and data.

    With `formula`, every net learns that one, in place of those of `family` and `clauses`.
    """

    GROWING: ClassVar[tuple[str, ...]] = ("seeds", *AXES)
    # The fingerprint covers the whole grid, so it changes as a run grows. The engine checks each cohort's data instead.
    FREE: ClassVar[tuple[str, ...]] = ("data_fingerprint",)

    formula: str | None = None
    family: Axis[Family] = ("random",)
    clauses: Axis[PositiveInt] = (8,)
    inputs: Annotated[int, Field(ge=1, le=MOST_VARIABLES)] | None = None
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
    weight_decay: NonNegativeFloat = 0.0
    initial_scale: PositiveFloat = 1.0
    mixed_precision: bool = False
    wide_biases: bool | None = None
    track_emergence: bool | None = None
    topic: TopicName = "recovery"

    @classmethod
    def of_topic(cls, topic: TopicName) -> Self:
        """The config of that experiment. For one of the paper's, it is the protocol that the claims require.

        >>> BooleanConfig.of_topic("scaling").hidden
        (16, 32, 64)
        """
        return cls(topic=topic).replace(**TOPICS[topic].protocol)

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.formula is not None:
            idle.update(dict.fromkeys(("family", "clauses"), "beside a formula of your own. Leave formula out"))
        if 1 not in self.outputs:
            reason = "on nets with several outputs, which have a sampler of their own. Set outputs=1"
            idle.update(dict.fromkeys(("sampler", "positives"), reason))
        if self.model == ("bilinear",):
            idle["wide_biases"] = "on a bilinear net. Choose another model"
        return idle

    def _values_if_unset(self) -> dict[str, Any]:
        """What these keys mean when they are None, or absent from a stored run.

        Programs and runs of format 1 chose both by the topic alone. Nothing else in training reads the topic.
        """
        return {"wide_biases": self.topic == "consecutive", "track_emergence": self.topic == "emergence"}

    def resolved(self) -> Self:
        """A copy in which those keys are set."""
        unset = {key: value for key, value in self._values_if_unset().items() if getattr(self, key) is None}
        return self.replace(**unset)

    def values_if_absent(self) -> dict[str, Any]:
        return {**super().values_if_absent(), **self._values_if_unset()}

    def protocol_values(self) -> dict[str, Any]:
        return self.resolved().model_dump()
