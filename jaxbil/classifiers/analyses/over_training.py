"""The spectra of a sweep's kept weights, and how near each copy is to the final model."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from jaxbil.classifiers.analyses.similarity import less_mean_logit
from jaxbil.classifiers.datasets.dataset import UNIT_VARIANCE
from jaxbil.errors import InputError, suggest
from jaxbil.storage.store import Arrays
from jaxbil.study.models import PLAIN_WEIGHTS, StoredModel
from jaxbil.study.runs import Runs
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.chains.centred import at_unit_size
from jaxbil.tensor.chains.chain import Chain, as_chain, bond_spectra
from jaxbil.tensor.chains.similarity import function_similarity, tree_similarity
from jaxbil.tensor.closed_form import similarity
from jaxbil.tensor.factors import unit_factors
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

_LISTED = 8  # eigenvalues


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


def spectra_over_training(
    runs: Runs | Trained,
    to_model: Callable[[Arrays], Any] | None = None,
    *,
    k: int = _LISTED,
    where: Mapping[str, Any] | None = None,
    mean: Any = None,
    covariance: Any = None,
    progress: bool = True,
) -> TrainingSpectra:
    """Effective rank, leading eigenvalues and similarity to the final model, at each epoch in `Task.keep` and the last.

    Members that diverged are left out, and one that stopped early ends there.

    Args:
        runs: from `load_runs` or `sweep.train`.
        to_model: from one set of weights to an `Interaction`, a `Chain` or a bilinear model. A study's run needs none,
            and its classifiers are taken less their mean logit.
        k: how many eigenvalues to list. The rank counts all of them.
        where: measure only the members with these settings, as in `{"width": 64}`.
        mean, covariance: of the inputs, for the similarity of whole models and for bonds, as in `bond_spectra`.
            The default variance is 1. With `to_model`, that is refused if a member's final model seems to read far
            larger numbers.
        progress: show a bar if the call takes more than two seconds.
    """
    if not isinstance(runs, Runs | Trained):
        raise InputError(f"Expected the result of load_runs(path) or of sweep.train; got {type(runs).__name__}.")
    sweep = runs.snapshot if isinstance(runs, Runs) else runs
    chosen = _members_with(sweep, {} if where is None else where)
    model_of = _model_of(runs, to_model)
    k = as_count("k", k)
    finished = _finished(sweep, chosen)
    groups = with_controls(sweep)
    inputs = {"mean": mean, "covariance": UNIT_VARIANCE if covariance is None else covariance}

    def chain_of(index: int, weights: Arrays) -> Chain:
        return as_chain(model_of(index, weights), "What to_model returns")

    found = {}
    for index in tqdm(finished, "Spectra", unit="model", delay=2, disable=not progress):
        if to_model is not None and covariance is None:
            _refuse_large_inputs(chain_of(index, sweep.weights(index)), mean)
        found[index] = of_member(sweep, groups[index], chain_of, k, **inputs)
    return joined(sweep, found)


class MemberSpectra(NamedTuple):
    """One member's rows of a `TrainingSpectra`, without its place, which changes as a sweep grows."""

    models: pd.DataFrame
    outputs: pd.DataFrame
    bonds: pd.DataFrame


def of_member(
    sweep: Snapshot, members: Sequence[int], chain_of: Callable[[int, Arrays], Chain], k: int = _LISTED, **inputs: Any
) -> MemberSpectra:
    """Of the first of `members`. A second one is its control."""
    columns = zip(("similarity", "control"), members, strict=False)
    finals = {column: chain_of(member, sweep.weights(member)) for column, member in columns}
    one_layer = len(finals["similarity"].layers) == 1
    final_forms = {column: _as_form(final) for column, final in finals.items() if one_layer}
    compare = function_similarity if one_layer else tree_similarity
    models, outputs, bonds = [], [], []
    for epoch, weights in weights_by_epoch(sweep, members[0]).items():
        chain = chain_of(members[0], weights)
        models.append({"epoch": epoch, **{column: compare(chain, each, **inputs) for column, each in finals.items()}})
        if one_layer:
            outputs += [{"epoch": epoch, **row} for row in _output_rows(_as_form(chain), final_forms, k)]
        else:
            spectra = bond_spectra(chain, constant=False, **inputs)
            bonds += [{"epoch": epoch, "bond": bond, **_summary(values, k)} for bond, values in enumerate(spectra)]
    return MemberSpectra(*(pd.DataFrame(rows or {"epoch": []}, dtype=float) for rows in (models, outputs, bonds)))


def joined(sweep: Snapshot, members: Mapping[int, MemberSpectra]) -> TrainingSpectra:
    models, outputs, bonds = (
        pd.concat(tables, keys=list(members), names=["member"]).reset_index("member")
        for tables in zip(*members.values(), strict=True)
    )
    names = {name for name in (*outputs, *bonds) if name.startswith("eigenvalue_")}
    eigenvalues = [f"eigenvalue_{place + 1}" for place in range(len(names))]
    return TrainingSpectra(
        members=pd.DataFrame(sweep.members),
        models=_table(models, "similarity", "control"),
        outputs=_table(outputs, "output", "effective_rank", *eigenvalues, "similarity", "control"),
        bonds=_table(bonds, "bond", "effective_rank", *eigenvalues),
    )


def weights_by_epoch(sweep: Snapshot, index: int) -> dict[int, Arrays]:
    """That member's kept weights in the order of training, and last its final weights."""
    last = sweep.epochs(index)
    kept = sweep.kept(index)
    places = {epoch: place for place, epoch in enumerate(sweep.kept_epochs(index)) if epoch < last}
    earlier = {epoch: {name: copies[places[epoch]] for name, copies in kept.items()} for epoch in sorted(places)}
    return {**earlier, last: sweep.weights(index)}


def _model_of(runs: Runs | Trained, to_model: Callable[[Arrays], Any] | None) -> Callable[[int, Arrays], Any]:
    """A function from a member's place in the sweep, and one set of its weights, to the model."""
    example = 'lambda weights: Interaction(weights["left"], weights["right"], weights["out"])'
    if callable(to_model):
        return lambda index, weights: to_model(weights)
    if to_model is not None:
        raise InputError(f"to_model must be a function, such as {example}; got {type(to_model).__name__}.")
    if not isinstance(runs, Runs) or runs.results["model"]["kind"] == PLAIN_WEIGHTS:
        raise InputError(f"jaxbil does not know what these weights compute. Pass to_model, such as {example}.")

    def classifier(index: int, weights: Arrays) -> Chain:
        return less_mean_logit(as_chain(StoredModel(**runs.results["models"][index]).from_weights(weights)))

    return classifier


def _members_with(sweep: Snapshot, where: Mapping[str, Any]) -> list[int]:
    if not isinstance(where, Mapping):
        raise InputError(f"where must be a dict of settings, such as {{'seed': 0}}; got {where!r}.")
    chosen = list(range(len(sweep.members)))
    for key, value in where.items():
        if key not in sweep.members[0]:
            raise InputError(f"The members have no setting {key!r}. {suggest(key, sweep.members[0])}")
        options = list(dict.fromkeys(sweep.members[index][key] for index in chosen))
        if not np.isscalar(value) or value not in options:
            raise InputError(f"No member has {key}={value!r}. Choose from: {options}.")
        chosen = [index for index in chosen if sweep.members[index][key] == value]
    return chosen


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


def _refuse_large_inputs(final: Chain, mean: Any) -> None:
    """Raise if the model seems to read far larger numbers than 1. An early one may have learnt no products yet."""
    at_unit_size(final, mean, None, "to_model(weights)", constant=True)


def with_controls(sweep: Snapshot) -> dict[int, tuple[int, ...]]:
    """Each finished member, and then its control: any next seed with its settings. The highest seed gets the lowest."""
    by_setting: dict[frozenset, list[int]] = {}
    for index, member in enumerate(sweep.members):
        if not sweep.diverged(index):
            by_setting.setdefault(frozenset({**member, "seed": None}.items()), []).append(index)
    groups: dict[int, tuple[int, ...]] = {}
    for alike in by_setting.values():
        by_seed = {sweep.members[index]["seed"]: index for index in alike}
        seeds = sorted(by_seed)
        following = dict(zip(seeds, [*seeds[1:], seeds[0]], strict=True))
        for index in alike:
            groups[index] = (index, by_seed[following[sweep.members[index]["seed"]]]) if len(seeds) > 1 else (index,)
    return dict(sorted(groups.items()))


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


def _table(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """With numbers in every column, even if it is empty."""
    table = rows.reindex(columns=["member", "epoch", *columns]).reset_index(drop=True).astype(float)
    return table.astype(dict.fromkeys(table.columns.intersection(["member", "epoch", "output", "bond"]), int))
