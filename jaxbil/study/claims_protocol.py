"""Whether a run followed a paper's protocol. Every study's claims are made here, so all judge that alike."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from jaxbil.study.claims import Claim
from jaxbil.study.config import Settings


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
