"""The challenge task's labels, measurements and claims."""

import dataclasses
import functools

import numpy as np
import optax
import pandas as pd
from flax import nnx

from jaxbil.analysis.claims import Claim
from jaxbil.analysis.eigenimages import decompose_through, leading
from jaxbil.data.dataset import Dataset, Split
from jaxbil.errors import ConfigError
from jaxbil.experiments.challenge.config import ChallengeConfig
from jaxbil.experiments.images.study import ImageStudy, member_table, sound_members
from jaxbil.experiments.images.task import classifier_task
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.config import members
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import effective_rank

_TRUE_MINUS_FALSE = [[-1.0, 1.0]]


def challenge_labels(x: np.ndarray, target: np.ndarray, threshold: float) -> np.ndarray:
    """1 where an image's cosine with the target, or with its complement, is above the threshold."""
    both = np.stack([target, 1 - target])
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(both, axis=1))
    return (x @ both.T > threshold * norms).any(1).astype(np.int32)


class ChallengeStudy(ImageStudy):
    def __init__(self, config: ChallengeConfig, data: Dataset) -> None:
        super().__init__(config, data)
        self.target = data.train.x[np.argmax(data.train.y == self.class_number("target", config.target))]
        self.arrays = tuple(Split(x, challenge_labels(x, self.target, config.threshold)) for x, _ in self.arrays)
        if self.arrays[0].y.all():
            raise ConfigError(f"With a threshold of {config.threshold}, every image counts as similar. Raise it.")
        self.members = members(config, config.regimes)
        task = classifier_task(
            config,
            len(data.train.y),
            lambda rngs: self._create(config.width, rngs),
            # This task clamps the noisy image, and keeps the learning rate constant.
            lambda weights: lambda x: BilinearMLP.from_weights(weights)(x.clip(0, 1)),
            noisy=any(member["noise"] for member in self.members),
        )
        self.task = dataclasses.replace(
            task, optimizer=lambda hyper: optax.adamw(hyper["learning_rate"], weight_decay=hyper["weight_decay"])
        )

    def _create(self, width: int, rngs: nnx.Rngs) -> BilinearMLP:
        return BilinearMLP(len(self.target), 2, width=width, bias=True, rngs=rngs)

    def measure(self, trained: Trained, progress: bool) -> Findings:
        pictures: dict[str, np.ndarray] = {}
        measures, spectra, (x, y) = {}, [], self.arrays[1]
        for index, member, weights in sound_members(trained, progress):
            model = BilinearMLP.from_weights(weights)
            form = model.interaction("embed").compose(after=_TRUE_MINUS_FALSE)
            spectrum, rank = decompose_through(form, model.embed[...])
            positive, negative = (leading(spectrum, sign, 2)[1][0] for sign in (+1, -1))
            margin = np.diff(np.asarray(model(x)))
            measures[index] = {
                "majority": max(y.mean(), 1 - y.mean()),
                "target_cosine": abs(positive[0] @ self.target) / np.linalg.norm(self.target),
                "effective_rank_embed": effective_rank(decompose(form, progress=False))[0],
                "effective_rank_input": rank[0],
                "constant": np.asarray(spectrum.constant)[0],
                "decomposition_error": np.abs(spectrum(x) - margin).max() / np.abs(margin).max(),
            }
            values = np.asarray(spectrum.values[0, :30])
            spectra.append(
                pd.DataFrame({"regime": member["regime"], "place": 1 + np.arange(len(values)), "value": values})
            )
            pictures.setdefault(
                member["regime"],
                np.stack([self.target, *positive[[0, -1]], *negative[[0, -1]], np.asarray(spectrum.linear)[0]]),
            )
        table = member_table(trained, measures)
        arrays = {"pictures": np.stack(list(pictures.values())), "pictured": np.array(list(pictures))}
        return Findings(table, arrays, self._claims(table), {"spectra": pd.concat(spectra, ignore_index=True)})

    def _claims(self, table: pd.DataFrame) -> list[Claim]:
        claim = functools.partial(Claim, differences=self.differences())
        ranks = table.pivot(index="seed", columns="regime", values="effective_rank_embed")
        with_decay = ranks.reindex(columns=["wd", "full"]).min(axis=1)
        return [
            claim(
                label="Fig. 8",
                statement="The top eigenvector resembles the target",
                measure="|cos| of the top positive eigenvector and the target, full, input basis",
                values=table.loc[table["regime"] == "full", "target_cosine"],
                above=0.5,
                note="The study judges by eye; the threshold is jaxbil's.",
            ),
            claim(
                label="Fig. 9",
                statement="Weight decay gives the sharpest spectrum",
                measure="lowest effective rank with weight decay ÷ lowest without, embedding basis",
                values=with_decay / ranks.reindex(columns=["none", "noise"]).min(axis=1),
                below=1,
            ),
        ]
