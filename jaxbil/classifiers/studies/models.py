"""The trained models of a study, and how they are measured: in compiled chunks, and each only once."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxbil.classifiers.analyses import over_training
from jaxbil.classifiers.datasets.dataset import UNIT_VARIANCE
from jaxbil.errors import InputError
from jaxbil.runtime import backends
from jaxbil.runtime.resources import release_free_memory, resolve_budget
from jaxbil.storage.identity import fingerprint
from jaxbil.storage.store import Arrays
from jaxbil.storage.workspace import Workspace
from jaxbil.study import measuring
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.chain import as_chain
from jaxbil.tensor.decomposition import Solve, decompose, whole_spectrum
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import Spectrum

R = TypeVar("R")
Rows = TypeVar("Rows", bound=tuple[int, ...])
Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Models:
    """What has been measured on them is kept in the workspace, by the fingerprints of their weights.

    Attributes:
        table: a row for each model, with its settings and whether it `diverged`. Seeds of one `regime` are compared.
        weights: of those that did not diverge, by their rows.
        rebuild: makes the model from its weights.
        pictured: the rows that the page draws.
    """

    table: pd.DataFrame
    weights: Mapping[int, Arrays]
    workspace: Workspace
    rebuild: Callable[[Any], Any] = BilinearMLP.from_weights
    pictured: Sequence[int] = ()

    @classmethod
    def of(cls, trained: Trained, workspace: Workspace, **fields: Any) -> "Models":
        table = pd.DataFrame(trained.members).assign(diverged=list(map(trained.diverged, range(len(trained.members)))))
        return cls(table, {row: trained.weights(row) for row in table.index[~table["diverged"]]}, workspace, **fields)

    def unless_all_diverged(self) -> "Models":
        if not self.weights:
            raise InputError("Every model diverged. Lower learning_rate, and pass --overwrite.")
        return self

    def model(self, index: int) -> Any:
        return self.rebuild(self.weights[index])

    def in_chunks(
        self, rows: Sequence[int], measure: Callable[[Any, Any, Solve], R], data: Any, more_bytes: int = 0
    ) -> Iterator[tuple[int, R]]:
        """`measure(model, data, solve)` of those models, compiled. `more_bytes` are for each, beside `working_bytes`.

        A model whose matrices are small differences of large terms is measured again, with the surer `decompose`.
        """
        examples = max((len(array) for array in jax.tree.leaves(data)), default=0)
        for index, (found, converged) in measuring.in_chunks(
            lambda weights, data: checked(measure, self.rebuild(weights), data),
            {index: self.weights[index] for index in rows},
            data,
            lambda weights: working_bytes(weights, examples) + more_bytes,
            resolve_budget(self.workspace.memory_budget),
        ):
            if not converged:
                found = jax.device_get(measure(self.model(index), data, functools.partial(decompose, progress=False)))
            yield index, found

    def measured(
        self,
        kind: type[R],
        compute: Callable[[list[int]], Iterable[tuple[int, R]]],
        settings: Mapping[int, object] | None = None,
    ) -> dict[int, R]:
        """A record for each finished model. `compute` gets those that have none yet.

        `settings` has for each model what its record depends on, beside its weights and what a run never changes.
        """

        def with_bar(rows: list[int]) -> Iterator[tuple[int, R]]:
            yield from tqdm(compute(rows), "Measuring", len(rows), unit="model", disable=not self.workspace.progress)
            release_free_memory()

        names = {index: name + (str(settings[index]) if settings else "") for index, name in self.fingerprints.items()}
        return measuring.once_each(self.workspace.stages / "measured", kind, names, with_bar)

    def compared(
        self, stage: str, kind: type[R], groups: Sequence[Rows], compare: Callable[[list[Rows]], Iterable[R]]
    ) -> dict[Rows, R]:
        """A record for each group of models. `compare` gets those that have none yet."""
        names = {group: "".join(self.fingerprints[index] for index in group) for group in groups}
        return measuring.once_each(
            self.workspace.stages / stage, kind, names, lambda new: zip(new, compare(new), strict=True)
        )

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
        found = self.compared(stage, Compared, pairs, lambda new: map(Compared, compare(new)))
        cosines = pd.DataFrame([found[pair].cosines for pair in pairs for _ in pair], columns=range(2), dtype=float)
        return cosines.groupby(np.ravel(pairs)).mean(skipna=False).reindex(self.table.index).to_numpy()

    def spectra_over_training(
        self, trained: Trained, to_model: Callable[[Arrays], Any]
    ) -> over_training.TrainingSpectra:
        """As the function of that name gives them for inputs of unit variance."""
        groups = list(over_training.with_controls(trained).values())

        def compare(new: list[tuple[int, ...]]) -> Iterator[over_training.MemberSpectra]:
            for group in tqdm(new, "Spectra", unit="model", delay=2, disable=not self.workspace.progress):
                yield over_training.of_member(
                    trained, group, lambda _, weights: as_chain(to_model(weights)), covariance=UNIT_VARIANCE
                )

        found = self.compared("over-training", over_training.MemberSpectra, groups, compare)
        return over_training.joined(trained, {group[0]: tables for group, tables in found.items()})

    def with_measures(self, rows: Mapping[int, Mapping[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
        """The table with these further columns, which are NaN where a model or a row has none."""
        floats = {index: {name: float(value) for name, value in row.items()} for index, row in rows.items()}
        added = pd.DataFrame.from_dict(floats, orient="index").reindex(index=self.table.index, columns=columns)
        return pd.concat([self.table.drop(columns="diverged"), added.astype(float), self.table["diverged"]], axis=1)

    @functools.cached_property
    def fingerprints(self) -> dict[int, str]:
        return {index: fingerprint(weights)[:16] for index, weights in self.weights.items()}


@dataclasses.dataclass(frozen=True)
class Compared:
    cosines: np.ndarray


def checked(measure: Callable[[Any, Any, Solve], R], model: Any, data: Any) -> tuple[R, jax.Array]:
    """For a compiled program: the measure, and whether all that it solved has converged."""
    converged = []

    def solve(form: Interaction) -> Spectrum:
        spectrum = whole_spectrum(form)
        converged.append(jnp.all(jnp.asarray(spectrum.converged)))
        return spectrum

    return measure(model, data, solve), jnp.array(converged, bool).all()


def working_bytes(weights: Arrays, examples: int) -> int:
    """An estimate of a model's matrices, the workspace of `eigh`, its vectors over the inputs, and activations."""
    width, inputs = weights["embed.weight"].shape
    outputs = len(weights["head.weight"])
    hidden = len(weights["left"]) if "left" in weights else len(weights["blocks.0.weight"]) // 2
    block = min(examples, backends.current().matmul_columns)
    matrices = outputs * width * (8 * width + 2 * block + inputs)
    activations = examples * (4 * width + 3 * hidden + 8 * outputs)
    return 4 * (matrices + activations + (4 * width + 2 * outputs) * (inputs + hidden))
