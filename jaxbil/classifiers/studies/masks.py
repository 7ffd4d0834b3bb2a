"""Each model's masks, their shuffled controls, and what both do to its predictions."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import mapped_back
from jaxbil.classifiers.analyses.eigenvectors_masks import adversarial_masks, mask_effect
from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.studies.images import finished_members
from jaxbil.classifiers.studies.masks_config import MaskConfig
from jaxbil.sweep.engine import Trained
from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.decomposition import decompose

_BORDER = 3  # pixels
_RARE = 0.01  # of the training images
_SEPARATED = 10  # a mask excites one of at least this many eigenvectors, and none of the others

_logits = jax.jit(lambda model, x: model(x))


@dataclasses.dataclass(frozen=True)
class MaskRecord:
    """`pictures` is [pictured, from the weights or shuffled, masks, pixels]. `effects` are means over the masks."""

    pictures: np.ndarray
    pictured: np.ndarray
    effects: pd.DataFrame


def attack(trained: Trained, data: Dataset, target: int, config: MaskConfig, progress: bool) -> MaskRecord:
    edge = rare_edge(data)
    mean_of_others = data.train.x[data.train.y != target].mean(0)
    test = jax.device_put(data.test)
    pictures: dict[str, np.ndarray] = {}
    effects = []
    for _, member, weights in finished_members(trained, progress):
        model = BilinearMLP.from_weights(weights)
        logits = functools.partial(_logits, model)
        rng = np.random.default_rng(member["seed"])
        allowed = edge if member["regime"] == "none" else np.ones_like(edge)
        for method, unsigned in _masks_by_method(model, target, config.masks).items():
            # A mask and its negative excite the same eigenvector; this sign adds to what images already have.
            signs = np.where(unsigned @ mean_of_others < 0, -1, 1)
            masks = unsigned * signs[:, None] * allowed
            shuffled = masks.copy()
            shuffled[:, allowed] = rng.permuted(masks[:, allowed], axis=1)
            repeated_to_fill = np.arange(config.masks) % len(masks)
            pictures.setdefault(f"{member['regime']}, {method}", np.stack([masks, shuffled])[:, repeated_to_fill])
            for kind, group in (("weights", masks), ("random", shuffled)):
                for mask in group:
                    effect = mask_effect(logits, test.x, test.y, mask, target, config.strengths)
                    effects.append(
                        effect.assign(regime=member["regime"], seed=member["seed"], method=method, mask=kind)
                    )
    keys = ["regime", "method", "mask", "seed", "strength"]
    return MaskRecord(
        pictures=np.stack(list(pictures.values())),
        pictured=np.array(list(pictures)),
        effects=pd.concat(effects).groupby(keys, sort=False, as_index=False).mean(),
    )


def rare_edge(data: Dataset) -> np.ndarray:
    """The pixels near the border that are almost never lit; all those near the border if none is that rare."""
    edge = np.ones(data.image_shape, bool)
    edge[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
    rare = edge.ravel() & ((data.train.x != 0).mean(0) < _RARE)
    return rare if rare.any() else edge.ravel()


def _masks_by_method(model: BilinearMLP, target: int, masks: int) -> dict[str, np.ndarray]:
    """By the reproduction study's method, from one class's pixel pictures, and by Pearce et al.'s, from all classes."""
    embed = np.asarray(model.embed[...])
    spectrum = decompose(model.interaction("embed"), progress=False)
    count = max(_SEPARATED, masks)
    from_pictures = adversarial_masks(mapped_back(spectrum, embed), target, count=count)
    in_embedding = adversarial_masks(spectrum, target, count=count, all_outputs=True)
    return {"study": from_pictures[:masks], "original": in_embedding[:masks] @ embed}
