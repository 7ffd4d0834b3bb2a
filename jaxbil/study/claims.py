"""A published claim beside our measurement and its control, and the verdict that follows from them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np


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


def _finite(values: Iterable[float]) -> list[float]:
    return [float(value) for value in values if math.isfinite(value)]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return float(np.mean(listed)) if listed else None
