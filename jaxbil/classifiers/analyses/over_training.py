"""The spectra of a sweep's kept weights, and how near each copy is to the final model."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.errors import InputError
from jaxbil.storage.store import Arrays
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.chains.centred import at_unit_size
from jaxbil.tensor.chains.chain import Chain, as_chain, bond_spectra
from jaxbil.tensor.chains.similarity import function_similarity, tree_similarity
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

ModelOf = Callable[[int, Arrays], Any]  # from a member's place in the sweep, and one set of its weights


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainingSpectra:
    """Tables whose `member` is a place in the sweep. For its settings: `table.join(members, on="member")`.

    `similarity` is with the member's own final model. `control` is with the final model of the next seed that has
    the same settings, and is NaN without one. Eigenvalues are by descending magnitude.

    Attributes:
        members: the settings of every member of the sweep.
        models: a row per member and `epoch`, with the `similarity` and `control` of the whole model.
        outputs: for models of one layer, a row per member, `epoch` and `output`, with the `effective_rank`,
            `eigenvalue_1` to `eigenvalue_K`, `similarity` and `control` of that output's matrix.
        bonds: for deeper models, a row per member, `epoch` and `bond`, with the `effective_rank` and the eigenvalues
            of `bond_spectra(chain, constant=False)`.
    """

    members: pd.DataFrame
    models: pd.DataFrame
    outputs: pd.DataFrame
    bonds: pd.DataFrame

    def __repr__(self) -> str:
        return f"TrainingSpectra(members={self.models['member'].nunique()}, epochs={self.models['epoch'].nunique()})"


def weights_by_epoch(sweep: Snapshot, index: int) -> dict[int, Arrays]:
    """That member's kept weights in the order of training, and last its final weights."""
    last = sweep.epochs(index)
    kept = sweep.kept(index)
    places = {epoch: place for place, epoch in enumerate(sweep.kept_epochs(index)) if epoch < last}
    earlier = {epoch: {name: copies[places[epoch]] for name, copies in kept.items()} for epoch in sorted(places)}
    return {**earlier, last: sweep.weights(index)}


def measure_spectra(
    sweep: Snapshot,
    model_of: ModelOf,
    chosen: Sequence[int],
    *,
    k: int,
    mean: Any = None,
    covariance: Any = None,
    progress: bool,
) -> TrainingSpectra:
    """Of the `chosen` members that did not diverge. A control may come from any member."""
    k = as_count("k", k)
    finished = _finished(sweep, chosen)
    controls = _controls(sweep)
    inputs = {"mean": mean, "covariance": 1 if covariance is None else covariance}

    def chain_of(index: int, weights: Arrays) -> Chain:
        return as_chain(model_of(index, weights), "What to_model returns")

    models, outputs, bonds = [], [], []
    for index in tqdm(finished, "Spectra", unit="model", delay=2, disable=not progress):
        ends = {"similarity": index, **({"control": controls[index]} if index in controls else {})}
        finals = {column: chain_of(member, sweep.weights(member)) for column, member in ends.items()}
        if covariance is None:  # judged by the final model, since an early one may have learnt no products yet
            at_unit_size(finals["similarity"], mean, None, "to_model(weights)", constant=True)
        one_layer = len(finals["similarity"].layers) == 1
        final_forms = {column: _as_form(final) for column, final in finals.items() if one_layer}
        compare = function_similarity if one_layer else tree_similarity
        for epoch, weights in weights_by_epoch(sweep, index).items():
            chain = chain_of(index, weights)
            place = {"member": index, "epoch": epoch}
            cosines = {column: compare(chain, final, **inputs) for column, final in finals.items()}
            models.append({**place, **cosines})
            if one_layer:
                outputs += [{**place, **row} for row in _output_rows(_as_form(chain), final_forms, k)]
            else:
                spectra = bond_spectra(chain, constant=False, **inputs)
                bonds += [{**place, "bond": bond, **_summary(values, k)} for bond, values in enumerate(spectra)]

    eigenvalues = _eigenvalue_names(outputs + bonds)
    return TrainingSpectra(
        members=pd.DataFrame(sweep.members),
        models=_table(models, "similarity", "control"),
        outputs=_table(outputs, "output", "effective_rank", *eigenvalues, "similarity", "control"),
        bonds=_table(bonds, "bond", "effective_rank", *eigenvalues),
    )


def _finished(sweep: Snapshot, chosen: Sequence[int]) -> list[int]:
    if not any(sweep.kept_epochs(index) for index in chosen):
        raise InputError(
            "This sweep kept no weights from along the way. Train it again with the epochs to keep, as in "
            "keep=[0, 1, 10] in your Task, or --config.keep=0,1,10 for vision.py."
        )
    finished = [index for index in chosen if not sweep.diverged(index)]
    if not finished:
        raise InputError("Every member diverged, so none has a final model. Train with a lower learning rate.")
    if diverged := len(chosen) - len(finished):
        _log.warning("%d of the %d members diverged, and are left out of the spectra.", diverged, len(chosen))
    return finished


def _controls(sweep: Snapshot) -> dict[int, int]:
    """For each member, that of the next seed with its settings. The highest seed gets the lowest."""
    by_setting: dict[frozenset, list[int]] = {}
    for index, member in enumerate(sweep.members):
        if not sweep.diverged(index):
            by_setting.setdefault(frozenset({**member, "seed": None}.items()), []).append(index)
    controls = {}
    for alike in by_setting.values():
        by_seed = {sweep.members[index]["seed"]: index for index in alike}
        seeds = sorted(by_seed)
        if len(seeds) > 1:
            following = dict(zip(seeds, [*seeds[1:], seeds[0]], strict=True))
            controls.update({index: by_seed[following[sweep.members[index]["seed"]]] for index in alike})
    return controls


def _as_form(chain: Chain) -> Interaction:
    """Only its quadratic part is read, which the chain's biases leave as it is."""
    return chain.layers[0].compose(before=chain.embed, after=chain.head)


def _output_rows(form: Interaction, finals: dict[str, Interaction], k: int) -> Iterator[dict[str, float]]:
    cosines = {column: np.diag(np.asarray(similarity(form, final), np.float64)) for column, final in finals.items()}
    for output, values in enumerate(_eigenvalues(form)):
        yield {"output": output, **_summary(values, k), **{column: each[output] for column, each in cosines.items()}}


def _eigenvalues(form: Interaction) -> np.ndarray:
    """Each output's, in float64. `decompose` would also hold a full set of eigenvectors for every output."""
    factors = unit_factors(form)
    if 2 * form.n_hidden < form.n_inputs:  # the matrices are zero outside the span of the hidden units
        sides = np.concatenate([factors.left, factors.right], dtype=np.float64)
        left, right = np.split(np.transpose(np.linalg.qr(sides.T, mode="r")), 2)
        factors = factors._replace(left=left, right=right)
    with threadpool_limits(1, "blas"):  # on matrices of this size, threads mostly wait for one another
        values = np.stack([np.linalg.eigvalsh(factors.matrix(output)) for output in range(form.n_outputs)])
    values = np.take_along_axis(values, np.argsort(-np.abs(values)), 1) * factors.scale[:, None]
    return np.pad(values, ((0, 0), (0, form.n_inputs - values.shape[1])))


def _summary(values: np.ndarray, k: int) -> dict[str, float]:
    """Of all eigenvalues, which come by descending magnitude."""
    sizes = np.abs(values / values[0]) if values[0] else np.array([np.nan])
    leading = {f"eigenvalue_{place}": value for place, value in enumerate(values[:k], 1)}
    return {"effective_rank": sizes.sum() ** 2 / np.sum(sizes**2), **leading}


def _eigenvalue_names(rows: list[dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name.startswith("eigenvalue_")))


def _table(rows: list[dict[str, float]], *columns: str) -> pd.DataFrame:
    """With numbers in every column, even if it is empty."""
    table = pd.DataFrame(rows, columns=["member", "epoch", *columns], dtype=float)
    return table.astype(dict.fromkeys(table.columns.intersection(["member", "epoch", "output", "bond"]), int))
