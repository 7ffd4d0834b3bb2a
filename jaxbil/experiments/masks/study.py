"""The mask study's members, measurements and claims."""

import functools

import jax
import numpy as np
import pandas as pd

from jaxbil.analysis.claims import Claim
from jaxbil.analysis.eigenimages import mapped_back
from jaxbil.analysis.masks import adversarial_masks, mask_effect
from jaxbil.data.dataset import Dataset
from jaxbil.experiments.images.study import ImageStudy, member_table, sound_members
from jaxbil.experiments.images.task import mlp_task
from jaxbil.experiments.masks.config import MaskConfig
from jaxbil.experiments.study import Findings
from jaxbil.experiments.vision.config import Regime, members
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.decomposition import decompose

REGIMES = {"noise": "with noise", "none": "with no regularisation, on rare edge pixels"}
_BORDER, _RARE = 3, 0.01

_logits = jax.jit(lambda model, x: model(x))


def rare_edge(data: Dataset) -> np.ndarray:
    """The pixels near the border that are almost never lit; all those near the border if none is that rare."""
    edge = np.ones(data.image_shape, bool)
    edge[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
    rare = edge.ravel() & ((data.train.x != 0).mean(0) < _RARE)
    return rare if rare.any() else edge.ravel()


class MaskStudy(ImageStudy):
    def __init__(self, config: MaskConfig, data: Dataset) -> None:
        super().__init__(config, data)
        self.config, self.target = config, self.class_number("target", config.target)
        self.members = members(config, {"noise": Regime(noise=config.noise), "none": Regime()})
        self.task = mlp_task(config, data, noisy=config.noise > 0)

    def measure(self, trained: Trained, progress: bool) -> Findings:
        (x, y), config, edge = self.data.train, self.config, rare_edge(self.data)
        others, test = x[y != self.target].mean(0), jax.device_put(self.data.test)
        measures: dict[int, dict] = {}
        pictures: dict[str, np.ndarray] = {}
        effects = []
        for index, member, weights in sound_members(trained, progress):
            model, rng = BilinearMLP.from_weights(weights), np.random.default_rng(member["seed"])
            allowed = edge if member["regime"] == "none" else np.ones_like(edge)
            for method, whole in self._masks(model).items():
                # A mask and its negative excite the same eigenvector; this sign adds to what images already have.
                masks = whole * np.where(whole @ others < 0, -1, 1)[:, None] * allowed
                shuffled = masks.copy()
                shuffled[:, allowed] = rng.permuted(masks[:, allowed], axis=1)
                pictures.setdefault(
                    f"{member['regime']}, {method}",
                    np.stack([masks, shuffled])[:, np.arange(config.masks) % len(masks)],
                )
                for kind, mask in [*(("weights", m) for m in masks), *(("random", m) for m in shuffled)]:
                    effect = mask_effect(
                        functools.partial(_logits, model), test.x, test.y, mask, self.target, config.strengths
                    )
                    effects.append(
                        effect.assign(regime=member["regime"], seed=member["seed"], method=method, mask=kind)
                    )
            measures[index] = {}
        keys = ["regime", "method", "mask", "seed", "strength"]
        table = pd.concat(effects).groupby(keys, sort=False, as_index=False).mean()
        arrays = {"pictures": np.stack(list(pictures.values())), "pictured": np.array(list(pictures))}
        return Findings(member_table(trained, measures), arrays, self._claims(table), {"effects": table})

    def _masks(self, model: BilinearMLP) -> dict[str, np.ndarray]:
        """By the study's method, from one class's pixel pictures, and by the original's, from all classes."""
        embed, spectrum = np.asarray(model.embed[...]), decompose(model.interaction("embed"), progress=False)
        count = max(10, self.config.masks)
        return {
            "study": adversarial_masks(mapped_back(spectrum, embed), self.target, count=count)[: self.config.masks],
            "original": adversarial_masks(spectrum, self.target, count=count, all_outputs=True)[: self.config.masks]
            @ embed,
        }

    def _claims(self, effects: pd.DataFrame) -> list[Claim]:
        strongest = effects[(effects["strength"] == max(self.config.strengths)) & (effects["method"] == "study")]
        accuracy = strongest.pivot(index=["regime", "seed"], columns="mask", values="accuracy")
        gap = (100 * (accuracy["random"] - accuracy["weights"])).reset_index(name="gap")
        return [
            Claim(
                label="V6",
                statement=f"Masks from the weights hurt more than random ones: {about}",
                measure="accuracy under random masks minus under ours, in points, at the greatest strength",
                values=gap.loc[gap["regime"] == regime, "gap"],
                above=0,
                differences=self.differences(),
            )
            for regime, about in REGIMES.items()
        ]
