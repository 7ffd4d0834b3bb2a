"""A published claim beside our measurement and its control, and the verdict that follows from them.

A verdict needs the paper's own settings, so a `Protocol` lists where ours differ, and makes claims that say so.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxbil.study.config import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Claim:
    """A claim holds for a seed whose value lies strictly between `above` and `below`.

    It is inconclusive if its control meets that criterion too, since the measure then cannot tell the two apart.

    Attributes:
        measure: what is measured, with its unit.
        published: the published value, or None where the source gives no number.
        values: ours, one per seed. NaN marks a seed that could not be measured.
        control: what ours is set against: a case in which the claim should be false.
        control_values: the same measure of the control. None if the measure is a ratio to it or a difference from it.
        differences: how our data or protocol differ from the source's.
        note: where the criterion comes from, or why nothing was measured.
    """

    label: str
    statement: str
    measure: str
    published: float | None = None
    values: Iterable[float] = ()
    control: str = ""
    control_values: Iterable[float] | None = None
    above: float | None = None
    below: float | None = None
    differences: tuple[str, ...] = ()
    note: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", _finite(self.values))
        if self.control_values is not None:
            object.__setattr__(self, "control_values", _finite(self.control_values))

    @property
    def criterion(self) -> str:
        if self.above is None:
            return "" if self.below is None else f"below {self.below:g}"
        return f"above {self.above:g}" if self.below is None else f"{self.above:g} to {self.below:g}"

    def record(self) -> dict[str, Any]:
        """The claim with its statistics and verdict, as JSON."""
        values = list(self.values)
        met = sum(map(self._meets_criterion, values))
        control_mean = _mean(self.control_values or ())
        differences = self.differences
        if values and self.control_values is not None and control_mean is None and not differences:
            differences = ("the control could not be measured",)
        if not (values and self.criterion):
            verdict = "not tested"
        elif differences:
            verdict = "not comparable"
        elif not met:
            verdict = "not reproduced"
        elif control_mean is not None and self._meets_criterion(control_mean):
            verdict = "inconclusive"
        else:
            verdict = "reproduced" if met == len(values) else "mixed"
        return {
            **dataclasses.asdict(self),
            "differences": differences,
            "criterion": self.criterion,
            "mean": _mean(values),
            "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "control_mean": control_mean,
            "met": met,
            "verdict": verdict,
        }

    def _meets_criterion(self, value: float) -> bool:
        return (self.above is None or value > self.above) and (self.below is None or value < self.below)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Our config beside the paper's.

    A single value must equal the paper's. A list or dict must include the paper's entries: further ones take
    nothing away, since `select` leaves their rows out. Seeds are counted, and only those that finished.

    Attributes:
        ignored: the keys on which no claim depends, such as those that only say where the data is.
        other_differences: those that no key shows, such as in the data itself.
    """

    ours: Settings
    paper: Settings
    ignored: Collection[str] = ()
    other_differences: Sequence[str] = ()

    def without(self, *keys: str) -> Self:
        """For a claim that does not depend on these keys."""
        return dataclasses.replace(self, ignored=(*self.ignored, *keys))

    def differences(self) -> list[str]:
        found = list(self.other_differences)
        for key, ours, paper in self._compared():
            if isinstance(paper, dict):
                found += [f"{key}.{name} is not as in the paper" for name in paper if ours.get(name) != paper[name]]
            elif not _covers(ours, paper):
                found.append(f"{key} is {ours}, not {paper}")
        return found

    def select(self, table: pd.DataFrame, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
        """The rows at the paper's values, along each axis that has them all. `columns` renames keys to columns."""
        for key, ours, paper in self._compared():
            column = (columns or {}).get(key, key)
            if isinstance(paper, tuple) and _covers(ours, paper) and column in table:
                table = table[table[column].isin(paper)]
        return table

    def claim(self, rows: pd.DataFrame, *, values: Iterable[float], pooled: bool = False, **fields: Any) -> Claim:
        """A claim whose `values` come from these `rows` of the run's table, which `finished_seeds` has filtered.

        There is at least one value a seed, unless they are `pooled` over several seeds.
        """
        claim = Claim(values=values, **fields)
        seeds = finished_seeds(rows)["seed"].nunique()
        if not pooled:
            seeds = min(seeds, len(list(claim.values)))
        differences = self.differences()
        needed = len(self.paper.protocol_values()["seeds"])
        if seeds < needed:
            differences.append(f"{seeds} of the {needed} seeds needed")
        return dataclasses.replace(claim, differences=tuple(differences))

    def _compared(self) -> list[tuple[str, Any, Any]]:
        ours = self.ours.protocol_values()
        paper = self.paper.protocol_values()
        return [(key, ours[key], paper[key]) for key in paper if key != "seeds" and key not in self.ignored]


def finished_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of those seeds none of whose models diverged. A value from half a seed is not that seed's."""
    return rows[~rows["seed"].isin(rows.loc[rows["diverged"], "seed"])]


def _covers(ours: Any, paper: Any) -> bool:
    return set(paper) <= set(ours) if isinstance(paper, tuple) else ours == paper


def _finite(values: Iterable[float]) -> list[float]:
    return [float(value) for value in values if math.isfinite(value)]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return float(np.mean(listed)) if listed else None
