"""What a topic is made of. A check's `value` is a pandas expression over runs.csv, on the rows that `where` picks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.experiments.boolean.config import BooleanConfig


@dataclasses.dataclass(frozen=True)
class Check:
    """With `pooled`, the claim is about the mean over nets, such as a rate of success."""

    label: str
    statement: str
    measure: str
    value: str
    where: str = "~diverged"
    published: float | None = None
    above: float | None = None
    below: float | None = None
    pooled: bool = False
    table: str = ""

    def claim(self, tables: Mapping[str, pd.DataFrame], differences: tuple[str, ...]) -> Claim:
        try:
            values = tables[self.table].query(self.where).eval(self.value).astype(float)
        except (KeyError, pd.errors.UndefinedVariableError):  # this grid did not measure it
            values = pd.Series([], dtype=float)
        fields = {key: getattr(self, key) for key in ("label", "statement", "measure", "published", "above", "below")}
        return Claim(**fields, values=[values.mean()] if self.pooled else values, differences=differences)


@dataclasses.dataclass(frozen=True)
class Plot:
    """Columns against `x`, with a panel for each value of `split`; or with one column, a line for each."""

    title: str
    x: str
    columns: Sequence[str]
    split: str | None = None
    table: str = ""
    dots: bool = False


@dataclasses.dataclass(frozen=True)
class Topic:
    title: str
    protocol: Mapping[str, Any]
    columns: Sequence[str]
    checks: Sequence[Check]
    plots: Sequence[Plot] = ()
    recovers: bool = False

    def judge(self, config: BooleanConfig, table: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> list[Claim]:
        if config.formula is not None:
            return []
        protocol = BooleanConfig(**self.protocol)
        # More values along an axis take nothing from the protocol, and the paper trains with and without an embedding.
        changed = [
            key
            for key, wanted in protocol
            if key not in ("topic", "seeds", "embedding")
            and not (
                set(wanted) <= set(getattr(config, key))
                if isinstance(wanted, tuple)
                else wanted == getattr(config, key)
            )
        ]
        differences = [f"{key} is {getattr(config, key)}, not {getattr(protocol, key)}" for key in changed]
        differences += [f"{len(config.seeds)} of the {len(protocol.seeds)} seeds needed"] * (
            len(config.seeds) < len(protocol.seeds)
        )
        return [check.claim({"": table, **tables}, tuple(differences)) for check in self.checks]


TEN = {"seeds": range(10)}
PER_CLAUSE = "rows per clause"
