"""The ranks of CP and dense models, how localised their factors and eigenvectors are, and CP fits to weights."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.cp_fit import fit_cp
from jaxbil.classifiers.analyses.eigenvectors import decompose_through, localisation
from jaxbil.classifiers.datasets.dataset import Dataset, Split
from jaxbil.classifiers.studies.images import finished_members, member_table
from jaxbil.study.models import StoredModel
from jaxbil.sweep.engine import Trained
from jaxbil.sweep.task import Member
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import effective_rank

SHOWN = 5  # eigenvectors and factors a class, as in the reproduction study's Figure 22
_FITTED_RANKS = (16, 32, 64)


@dataclasses.dataclass(frozen=True)
class CPRecord:
    """`eigenvectors` and `factors` are [shown, classes, pictures, pixels]. `fits` needs a dense model."""

    shown: np.ndarray
    eigenvectors: np.ndarray
    factors: np.ndarray
    fits: pd.DataFrame | None


def stored_model(member: Member) -> StoredModel:
    return StoredModel("bilinear_mlp" if member["variant"] == "dense" else "cp")


def measure(trained: Trained, data: Dataset, validation: Split | None, progress: bool) -> tuple[pd.DataFrame, CPRecord]:
    measures = {}
    eigenvectors = {}
    factors = {}
    last_dense = None  # has the strongest weight decay
    for index, member, weights in finished_members(trained, progress):
        model = stored_model(member).from_weights(weights)
        in_embed = model.interaction("embed")
        form = model.interaction()
        spectrum, input_ranks = decompose_through(in_embed, jnp.asarray(weights["embed.weight"]))
        eigenvectors[index] = np.asarray(spectrum.vectors)[:, np.arange(SHOWN) % spectrum.k]
        factors[index] = leading_factors(form)
        measures[index] = {
            "effective_rank_embed": np.nanmean(effective_rank(decompose(in_embed, progress=False))),
            "effective_rank_input": np.nanmean(input_ranks),
            "active_factors": np.asarray(form.out).any(0).sum(),
            "localisation_eigenvectors": np.nanmean(localisation(eigenvectors[index], data.image_shape)),
            "localisation_factors": np.nanmean(localisation(factors[index], data.image_shape)),
        }
        if validation is not None:
            measures[index]["validation_accuracy"] = _accuracy(model, validation)
        measures[index]["parameters"] = sum(weight.size for weight in weights.values())
        if member["variant"] == "dense":
            last_dense = form

    table = member_table(trained, measures)
    finished = table[~table["diverged"]]
    dense = finished[finished["variant"] == "dense"]
    factored = finished[finished["variant"] != "dense"]
    score = "accuracy" if validation is None else "validation_accuracy"
    if validation is not None:
        table["chosen"] = table.index.isin(factored.nlargest(1, score).index)
    shown = [*dense.index[-1:], *factored.groupby("variant", sort=False)[score].idxmax()]
    record = CPRecord(
        shown=np.array(shown),
        eigenvectors=np.stack([eigenvectors[index] for index in shown]),
        factors=np.stack([factors[index] for index in shown]),
        fits=None if last_dense is None else _fits(last_dense, data),
    )
    return table, record


def leading_factors(form: Interaction) -> np.ndarray:
    """[classes, 2 * SHOWN, inputs]: the left and right sides of the hidden units that weigh most in each class."""
    sides = np.stack([form.left, form.right], axis=1)
    weights = np.abs(np.asarray(form.out)) * np.linalg.norm(sides, axis=-1).prod(1)
    heaviest = np.argsort(-weights, axis=1)[:, np.arange(SHOWN) % form.n_hidden]
    return sides[heaviest].reshape(form.n_outputs, 2 * SHOWN, -1)


def _fits(form: Interaction, data: Dataset) -> pd.DataFrame:
    """CP fits to a dense model. Its mean logit changes no prediction, so no factor is spent on it."""
    form = form.compose(after=np.eye(form.n_outputs) - 1 / form.n_outputs)
    ranks = [rank for rank in _FITTED_RANKS if rank < form.n_hidden] or [max(1, form.n_hidden // 2)]
    fits = [fit_cp(form, rank, restarts=1) for rank in ranks]
    return pd.DataFrame(
        {
            "rank": fit.n_hidden,
            "error": error,
            "accuracy": _accuracy(fit, data.test),
            "localisation": np.nanmean(localisation(leading_factors(fit), data.image_shape)),
        }
        for fit, error in [*fits, (form, 0.0)]
    )


def _accuracy(model: Any, split: Split) -> float:
    return float(np.mean(np.asarray(model(split.x)).argmax(-1) == split.y))
