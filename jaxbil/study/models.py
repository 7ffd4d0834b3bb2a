"""What kind of model a row of a run is, and where its weights are."""

import dataclasses
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxbil.errors import StorageError
from jaxbil.storage.store import Arrays

EXTERNAL = "external"  # a model that the run only read
PLAIN_WEIGHTS = "weights"  # a member of the user's own task
CENTRED_LAYER = "centred_layer"  # `left`, `right` and `out` under a softmax, which ignores the mean logit

# By the kind that runs store, the function that makes the model. They load Flax, which a run's table does not need.
_FROM_FOLDER = {
    "transformer": "jaxbil.language.model.loading:load_transformer",
    "bilinear_mlp": "jaxbil.classifiers.models.loading:load_classifier",
}
_FROM_WEIGHTS = {
    "bilinear_mlp": "jaxbil.tensor.bilinear_mlp:BilinearMLP.from_weights",
    CENTRED_LAYER: "jaxbil.tensor.bilinear_mlp:from_centred_layer",
    "regressor": "jaxbil.classifiers.studies.vision.regression:regressor",
    "cp": "jaxbil.classifiers.models.cp:CPModel.from_weights",
    "boolean": "jaxbil.boolean.net:BooleanNet",
    PLAIN_WEIGHTS: "builtins:dict",
}


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """`options` are what its weights do not show. `folder` lies in the run's; without one, it is a sweep's member."""

    kind: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    folder: str | None = None

    def from_folder(self, run_folder: Path) -> Any:
        assert self.folder is not None
        return self._function(_FROM_FOLDER)(run_folder / self.folder)

    def from_weights(self, weights: Arrays) -> Any:
        return self._function(_FROM_WEIGHTS)(weights, **self.options)

    def _function(self, by_kind: dict[str, str]) -> Callable[..., Any]:
        if self.kind not in by_kind:
            raise StorageError(f"The run holds a {self.kind!r} model, which this jaxbil lacks. Upgrade jaxbil.")
        return pkgutil.resolve_name(by_kind[self.kind])
