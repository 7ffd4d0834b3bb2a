"""`spectra_over_training`, for a stored run or a sweep in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxbil.classifiers.analyses.narrowing import UNIT_VARIANCE
from jaxbil.classifiers.analyses.over_training import ModelOf, TrainingSpectra, measure_spectra
from jaxbil.classifiers.analyses.similarity_seed_similarity import less_mean_logit
from jaxbil.errors import InputError, suggest
from jaxbil.storage.store import Arrays
from jaxbil.study.models import PLAIN_WEIGHTS, StoredModel
from jaxbil.study.runs import Runs
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.snapshot import Snapshot
from jaxbil.tensor.chains.chain import Chain, as_chain


def spectra_over_training(
    runs: Runs | Trained,
    to_model: Callable[[Arrays], Any] | None = None,
    *,
    k: int = 8,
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
            The default variance is that of each member's final model, or 1 for a study's run without `to_model`.
        progress: show a bar if the call takes more than two seconds.
    """
    if not isinstance(runs, Runs | Trained):
        raise InputError(f"Expected the result of load_runs(path) or of sweep.train; got {type(runs).__name__}.")
    sweep = runs.snapshot if isinstance(runs, Runs) else runs
    chosen = _members_with(sweep, {} if where is None else where)
    if to_model is None and covariance is None:
        covariance = UNIT_VARIANCE
    return measure_spectra(
        sweep, _model_of(runs, to_model), chosen, k=k, mean=mean, covariance=covariance, progress=progress
    )


def _model_of(runs: Runs | Trained, to_model: Callable[[Arrays], Any] | None) -> ModelOf:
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
