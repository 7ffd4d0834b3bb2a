"""The models of a vision run, as each kind of measuring is given them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.runtime.resources import resolve_budget
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.store import Arrays
from jaxbil.storage.workspace import Workspace
from jaxbil.study import measuring
from jaxbil.tensor.bilinear_mlp import BilinearMLP

R = TypeVar("R")
Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Models:
    """What has been measured on them is kept in the workspace, by the fingerprints of their weights.

    Attributes:
        table: a row for each model, with its setting as its `regime`, and whether it `diverged`.
        weights: of those that did not diverge, by their rows.
        pictured: the rows that the page draws.
    """

    table: pd.DataFrame
    weights: Mapping[int, Arrays]
    residual: bool
    pictured: Sequence[int]
    workspace: Workspace

    def model(self, index: int) -> BilinearMLP:
        return self.rebuild(self.weights[index])

    def rebuild(self, weights: Mapping[str, Any]) -> BilinearMLP:
        return BilinearMLP.from_weights(weights, residual=self.residual)

    def in_chunks(
        self, rows: Sequence[int], measure: Callable[[BilinearMLP, Any], R], data: Any, needs: Callable[[Arrays], int]
    ) -> Iterable[tuple[int, R]]:
        """`measure(model, data)` of those models, compiled. `needs` gives the bytes for one from its weights."""
        return measuring.in_chunks(
            lambda weights, data: measure(self.rebuild(weights), data),
            {index: self.weights[index] for index in rows},
            data,
            needs,
            resolve_budget(self.workspace.memory_budget),
        )

    def measured(self, kind: type[R], compute: Callable[[list[int]], Iterable[tuple[int, R]]]) -> dict[int, R]:
        """A record for each finished model. `compute` gets those that have none yet."""

        def with_bar(rows: list[int]) -> Iterable[tuple[int, R]]:
            return tqdm(compute(rows), "Measuring", len(rows), unit="model", disable=not self.workspace.progress)

        return measuring.once_each(self.workspace.stages / "measures", kind, self._fingerprints, with_bar)

    def mean_with_other_seeds(
        self,
        stage: str,
        pairs_of: Callable[[Sequence[int]], Iterable[Pair]],
        compare: Callable[[list[Pair]], Iterable[np.ndarray]],
    ) -> np.ndarray:
        """[models, 2]: the means of a similarity and its control over a model's pairs, or NaN if it is in none.

        `pairs_of` chooses them among the models of a setting, and `compare` gets those that are new.
        """
        settings = self.table.loc[list(self.weights)].groupby("regime")
        pairs = [pair for _, rows in settings for pair in pairs_of(rows.index.tolist())]
        names = {pair: "".join(self._fingerprints[index] for index in pair) for pair in pairs}
        found = measuring.once_each(
            self.workspace.stages / stage,
            Compared,
            names,
            lambda new: zip(new, map(Compared, compare(new)), strict=True),
        )
        cosines = pd.DataFrame([found[pair].cosines for pair in pairs for _ in pair], columns=range(2), dtype=float)
        return cosines.groupby(np.ravel(pairs)).mean(skipna=False).reindex(self.table.index).to_numpy()

    def with_measures(self, rows: Mapping[int, Mapping[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
        """The table with these further columns, which are NaN where a model or a row has none."""
        floats = {index: {name: float(value) for name, value in row.items()} for index, row in rows.items()}
        added = pd.DataFrame.from_dict(floats, orient="index").reindex(index=self.table.index, columns=columns)
        return pd.concat([self.table.drop(columns="diverged"), added.astype(float), self.table["diverged"]], axis=1)

    @functools.cached_property
    def _fingerprints(self) -> dict[int, str]:
        return {index: fingerprint(weights)[:16] for index, weights in self.weights.items()}


@dataclasses.dataclass(frozen=True)
class Compared:
    cosines: np.ndarray
