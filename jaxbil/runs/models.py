"""What kind of model a row of a run is, and where its weights are."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxbil.errors import StorageError
from jaxbil.store import Arrays

EXTERNAL = "external"  # a model that the run only read
PLAIN_WEIGHTS = "weights"  # a member of the user's own task
CENTRED_LAYER = "centred_layer"  # `left`, `right` and `out` under a softmax, which ignores the mean logit


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """`options` are what its weights do not show. `folder` lies in the run's; without one, it is a sweep's member."""

    kind: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    folder: str | None = None

    def from_folder(self, run_folder: Path) -> Any:
        # Imported late, here and below, since they load Flax, which a run's table does not need.
        from jaxbil.convert.classifier import load_classifier
        from jaxbil.convert.transformer import load_transformer

        assert self.folder is not None
        load = self._by_kind({"transformer": load_transformer, "bilinear_mlp": load_classifier})
        return load(run_folder / self.folder)

    def from_weights(self, weights: Arrays) -> Any:
        from jaxbil.models.bilinear_mlp import BilinearMLP
        from jaxbil.models.boolean_net import BooleanNet
        from jaxbil.models.cp import CPModel

        builders: dict[str, Callable[..., Any]] = {
            "bilinear_mlp": BilinearMLP.from_weights,
            CENTRED_LAYER: lambda layer: BilinearMLP.from_weights(_centred_mlp(layer)),
            "cp": CPModel.from_weights,
            "boolean": BooleanNet,
            PLAIN_WEIGHTS: dict,
        }
        return self._by_kind(builders)(weights, **self.options)

    def _by_kind(self, functions: dict[str, Callable[..., Any]]) -> Callable[..., Any]:
        if self.kind not in functions:
            raise StorageError(f"The run holds a {self.kind!r} model, which this jaxbil lacks. Upgrade jaxbil.")
        return functions[self.kind]


def _centred_mlp(layer: Arrays) -> Arrays:
    """The logits less their mean, as a `BilinearMLP`, which can be saved and exported like any classifier."""
    return {
        "embed.weight": np.eye(layer["left"].shape[1], dtype=layer["left"].dtype),
        "blocks.0.weight": np.concatenate([layer["left"], layer["right"]]),
        "head.weight": layer["out"] - layer["out"].mean(0),
    }
