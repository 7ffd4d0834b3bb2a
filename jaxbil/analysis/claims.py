"""A published claim beside our measurement, and the verdict that follows from them."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Claim:
    """A claim holds for a seed whose value lies strictly between `above` and `below`.

    Attributes:
        measure: what is measured, with its unit.
        published: the published value, or None where the source gives no number.
        values: ours, one per seed. NaN marks a seed that could not be measured.
        differences: how our data or protocol differ from the source's.
        note: where the criterion comes from, or why nothing was measured.
    """

    label: str
    statement: str
    measure: str
    published: float | None = None
    values: Iterable[float] = ()
    above: float | None = None
    below: float | None = None
    differences: tuple[str, ...] = ()
    note: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", [float(value) for value in self.values if math.isfinite(value)])

    @property
    def criterion(self) -> str:
        if self.above is None:
            return "" if self.below is None else f"below {self.below:g}"
        return f"above {self.above:g}" if self.below is None else f"{self.above:g} to {self.below:g}"

    def record(self) -> dict[str, Any]:
        """The claim with its statistics and verdict, as JSON."""
        values = np.array(self.values)
        low, high = (
            (-np.inf if self.above is None else self.above),
            (np.inf if self.below is None else self.below),
        )
        met = int(np.sum((low < values) & (values < high)))
        if not (len(values) and self.criterion):
            verdict = "not tested"
        elif self.differences:
            verdict = "not comparable"
        else:
            verdict = {len(values): "reproduced", 0: "not reproduced"}.get(met, "mixed")
        return {
            **dataclasses.asdict(self),
            "criterion": self.criterion,
            "mean": float(values.mean()) if len(values) else None,
            "std": float(values.std(ddof=1)) if len(values) > 1 else None,
            "met": met,
            "verdict": verdict,
        }
