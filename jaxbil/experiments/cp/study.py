"""The CP study's members and measurements."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbil import sweep
from jaxbil.analysis.cp_fit import fit_cp
from jaxbil.analysis.eigenimages import decompose_through, localisation
from jaxbil.data.assemble import held_out
from jaxbil.data.dataset import Dataset, Split
from jaxbil.experiments.cp.claims import judge
from jaxbil.experiments.cp.config import CPConfig
from jaxbil.experiments.cp.task import make_task
from jaxbil.experiments.images.study import ImageStudy, member_table, sound_members
from jaxbil.experiments.study import Findings
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.cp import CPModel
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.spectrum import effective_rank

SHOWN = 5  # eigenvectors and factors a class, as in the study's Figure 22
_FITTED_RANKS = (16, 32, 64)


class CPStudy(ImageStudy):
    shapes = ("variant", "rank")

    def __init__(self, config: CPConfig, data: Dataset) -> None:
        super().__init__(config, data)
        self.config, self.model_record, self.valid = config, {"kind": "cp"}, None
        if config.validation:
            held = held_out(data.train.y, config.validation, data.name)
            train, self.valid = (Split(data.train.x[rows], data.train.y[rows]) for rows in (~held, held))
            data = dataclasses.replace(data, train=train)
            self.arrays = (train, data.test)
        grid = functools.partial(sweep.grid, seed=config.seeds, learning_rate=[config.learning_rate])
        self.members = grid(
            variant=["dense"], rank=[config.width], penalty=[0.0], noise=[0.0], weight_decay=sorted(set(config.dense))
        )
        for variant in config.variants:
            penalty = [0.0] if variant == "fixed" else config.penalty
            self.members += grid(
                variant=[variant],
                rank=config.ranks,
                penalty=penalty,
                noise=config.noise,
                weight_decay=config.weight_decay,
            )
        self.task = functools.partial(make_task, config, data)

    def measure(self, trained: sweep.Trained, progress: bool) -> Findings:
        measures, pictures, dense = {}, {}, None
        for index, member, weights in sound_members(trained, progress):
            model = (BilinearMLP if member["variant"] == "dense" else CPModel).from_weights(weights)
            measures[index], pictures[index] = self._measure(model, weights["embed.weight"])
            measures[index].update(parameters=sum(w.size for w in weights.values()))
            dense = model if member["variant"] == "dense" else dense  # ends at the strongest weight decay
        table = member_table(trained, measures)
        factored = table[(table["variant"] != "dense") & ~table["diverged"]]
        if self.valid is not None:
            table["chosen"] = table.index.isin(factored.nlargest(1, "validation_accuracy").index)
        # Each variant's most accurate model, and the dense one with the strongest weight decay.
        score = "accuracy" if self.valid is None else "validation_accuracy"
        shown = [
            *table[(table["variant"] == "dense") & ~table["diverged"]].index[-1:],
            *factored.groupby("variant", sort=False)[score].idxmax(),
        ]
        arrays = {
            "shown": np.array(shown),
            **{key: np.stack([pictures[i][key] for i in shown]) for key in ("eigenvectors", "factors")},
        }
        tables = {} if dense is None else {"fits": self._fits(dense.interaction())}
        return Findings(
            table, arrays, judge(table, self.config, self.differences("variants", "ranks", "dense")), tables
        )

    def _measure(self, model: BilinearMLP | CPModel, embed: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        inner, form, shape = model.interaction("embed"), model.interaction(), self.data.image_shape
        spectrum, ranks = decompose_through(inner, jnp.asarray(embed))
        pictures = {
            "eigenvectors": np.asarray(spectrum.vectors)[:, np.arange(SHOWN) % spectrum.k],
            "factors": leading_factors(form),
        }
        row = {
            "effective_rank_embed": np.nanmean(effective_rank(decompose(inner, progress=False))),
            "effective_rank_input": np.nanmean(ranks),
            "active_factors": np.asarray(form.out).any(0).sum(),
            **{f"localisation_{name}": np.nanmean(localisation(vectors, shape)) for name, vectors in pictures.items()},
        }
        if self.valid is not None:
            row["validation_accuracy"] = _accuracy(model, self.valid)
        return row, pictures

    def _fits(self, form: Interaction) -> pd.DataFrame:
        """CP fits to a dense model. Its mean logit changes no prediction, so no factor is spent on it."""
        form = form.compose(after=np.eye(form.n_outputs) - 1 / form.n_outputs)
        ranks = [rank for rank in _FITTED_RANKS if rank < form.n_hidden] or [max(1, form.n_hidden // 2)]
        fits = [*(fit_cp(form, rank, restarts=1) for rank in ranks), (form, 0.0)]
        return pd.DataFrame(
            {
                "rank": fit.n_hidden,
                "error": error,
                "accuracy": _accuracy(fit, self.data.test),
                "localisation": np.nanmean(localisation(leading_factors(fit), self.data.image_shape)),
            }
            for fit, error in fits
        )


def leading_factors(form: Interaction) -> np.ndarray:
    """[classes, 2 * SHOWN, inputs]: the left and right sides of the hidden units that weigh most in each class."""
    sides = np.stack([form.left, form.right], axis=1)
    weights = np.abs(np.asarray(form.out)) * np.linalg.norm(sides, axis=-1).prod(1)
    return sides[np.argsort(-weights, axis=1)[:, np.arange(SHOWN) % form.n_hidden]].reshape(
        form.n_outputs, 2 * SHOWN, -1
    )


def _accuracy(model: Any, split: Split) -> float:
    return float(np.mean(np.asarray(model(split.x)).argmax(-1) == split.y))
