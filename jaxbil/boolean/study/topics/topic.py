"""What a topic is made of."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

TEN_SEEDS = {"seeds": range(10)}
PER_CLAUSE = "rows per clause"
BEYOND_CHANCE = 1.1  # a ratio to chance that untrained nets do not reach on average, as they would 1


@dataclasses.dataclass(frozen=True)
class Control:
    """A case in which a claim should be false. Its expressions, where given, replace those of the check."""

    about: str
    _: dataclasses.KW_ONLY
    nets: str | None = None
    where: str | None = None
    value: str | None = None
    untrained: bool = False


UNTRAINED = Control("untrained nets", untrained=True)


@dataclasses.dataclass(frozen=True)
class Check:
    """A claim of the paper. `value`, `nets` and `where` are pandas expressions over the columns of runs.csv.

    Attributes:
        nets: picks by their settings the nets that it is about. A seed counts only if all of these finished.
        where: picks among those by what was measured.
        pooled: the claim is about the mean over nets, such as a rate of success.
        during_training: `value` and `where` are over the emergence table instead.
    """

    label: str
    statement: str
    measure: str
    value: str
    _: dataclasses.KW_ONLY
    nets: str | None = None
    where: str | None = None
    published: float | None = None
    above: float | None = None
    below: float | None = None
    pooled: bool = False
    during_training: bool = False
    control: Control = UNTRAINED


@dataclasses.dataclass(frozen=True)
class Plot:
    """Columns against `x`, with a panel for each value of `split`; or with one column, a line for each."""

    title: str
    x: str
    columns: Sequence[str]
    split: str | None = None
    during_training: bool = False
    dots: bool = False


@dataclasses.dataclass(frozen=True)
class Topic:
    """One experiment.

    Attributes:
        protocol: the paper's config values, but for `wide_biases` and `track_emergence`, which follow the topic.
        columns: those of the summary.
        recovers: whether each net's formula is read back.
    """

    title: str
    protocol: Mapping[str, Any]
    columns: Sequence[str]
    checks: Sequence[Check]
    plots: Sequence[Plot] = ()
    recovers: bool = False
