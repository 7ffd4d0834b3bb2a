"""Which classifier to report on."""

from typing import Annotated, Any

import pydantic

from jaxbil.classifiers.models.tensor_names_classifier_names import parse_names
from jaxbil.study.config import PathText, Settings


def _typed_names(value: Any) -> Any:
    if value is None:
        return {}
    return parse_names([value]) if isinstance(value, str) else value


class ClassifierConfig(Settings):
    """`checkpoint`, `residual` and `names` are as for `load_classifier`. `dataset` supplies the test images.

    Without `residual`, a model that the test images show to need the other reading is refused.
    """

    FREE = ("names",)  # the fingerprint of the weights tells whether two mappings give the same model

    checkpoint: PathText
    dataset: PathText
    encoding: str | None = None
    residual: bool | None = None
    names: Annotated[dict[str, str], pydantic.BeforeValidator(_typed_names)] = pydantic.Field(default_factory=dict)
