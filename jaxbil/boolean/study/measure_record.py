"""The results behind the page. Only this module knows the names under which analysis.npz holds them."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxbil.boolean.formula import Formula
from jaxbil.storage.store import Arrays
from jaxbil.study.runs import Runs


@dataclasses.dataclass(frozen=True)
class ShownNet:
    """A net that the page opens. `index` is its row in the run's table, which says what kind of net it is.

    Attributes:
        formulas: what each output was trained on.
        agreement: of the net with the formula recovered from it, by kind of input.
        support: the neurons behind each clause that was read from its weights.
        start: its weights before training. Only the first of the shown nets can have them.
    """

    index: int
    weights: Arrays
    formulas: list[Formula]
    agreement: pd.DataFrame | None = None
    support: pd.DataFrame | None = None
    start: Arrays | None = None


@dataclasses.dataclass(frozen=True)
class BooleanRecord:
    """`emergence` has the measures of the codes in the course of training."""

    shown: list[ShownNet]
    emergence: pd.DataFrame | None = None

    def by_stored_name(self) -> dict[str, Any]:
        """Arrays and tables, for `Findings.record`, which leaves out those that are None."""
        stored: dict[str, Any] = {"shown": np.array([net.index for net in self.shown])}
        for net in self.shown:
            stored |= _prefixed(f"net{net.index}/", net.weights)
            stored[f"formulas{net.index}"] = np.array([str(formula) for formula in net.formulas])
            stored[f"agreement{net.index}"] = net.agreement
            stored[f"support{net.index}"] = net.support
        stored |= _prefixed("start/", self.shown[0].start or {})
        stored["emergence"] = self.emergence
        return stored

    @classmethod
    def of(cls, runs: Runs) -> Self:
        arrays = runs.analysis
        shown = [
            ShownNet(
                index=index,
                weights=_under(f"net{index}/", arrays),
                formulas=[Formula.parse(text) for text in arrays[f"formulas{index}"].tolist()],
                agreement=runs.tables.get(f"agreement{index}"),
                support=runs.tables.get(f"support{index}"),
            )
            for index in arrays["shown"].tolist()
        ]
        shown[0] = dataclasses.replace(shown[0], start=_under("start/", arrays) or None)
        return cls(shown, runs.tables.get("emergence"))


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
