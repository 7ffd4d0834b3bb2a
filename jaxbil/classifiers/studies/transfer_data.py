"""The transfer study's four data sets, in one frame."""

from collections.abc import Mapping

from jaxbil.classifiers.datasets.dataset import Dataset
from jaxbil.classifiers.datasets.dataset_centring import centred
from jaxbil.classifiers.datasets.loading import load_dataset
from jaxbil.classifiers.datasets.official import OFFICIAL, why_not_official
from jaxbil.classifiers.studies.transfer import DISSIMILAR, SIMILAR
from jaxbil.classifiers.studies.transfer_config import TransferConfig
from jaxbil.errors import DataError

_BOX = 20 / 28  # MNIST's digits fill a 20-pixel box in a 28-pixel frame
_PUBLISHED_ON = {"digits": "emnist_digits", "letters": "emnist_letters", "usps": "usps"}  # by config key


def load_others(config: TransferConfig, main: Dataset) -> dict[str, Dataset]:
    """The data sets beside the main one, by config key. All must have the classes that the claims name."""
    others = {key: load_dataset(getattr(config, key)) for key in _PUBLISHED_ON}
    digits = {pair[0] for pair in (*SIMILAR, *DISSIMILAR)}
    letters = {pair[1] for pair in (*SIMILAR, *DISSIMILAR)}
    for key, data in {"main": main, **others}.items():
        needed = letters if key == "letters" else digits
        is_grey = len(data.image_shape) == 2
        labels_agree = key == "letters" or data.classes == main.classes
        if not (is_grey and labels_agree and needed <= set(data.classes)):
            raise DataError(f"{data.name} must hold grey images of the classes {', '.join(sorted(needed))}.")
    return others


def unofficial_sets(others: Mapping[str, Dataset]) -> dict[str, str]:
    """By config key: how each set differs from the one that the reproduction study used, if it does."""
    differences = {}
    for key, name in _PUBLISHED_ON.items():
        if (reason := why_not_official(name, others[key])) is not None:
            differences[key] = f"the data under {key} is not the official {OFFICIAL[name].title} ({reason})"
    return differences


def centred_sets(main: Dataset, others: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Each set centred by its mass in the main set's frame. `usps_box` is USPS again, at the size of MNIST's digits."""
    frame = main.image_shape
    sets = {key: centred(data, frame) for key, data in {"main": main, **others}.items()}
    sets["usps_box"] = centred(others["usps"], frame, tuple(round(_BOX * side) for side in frame))
    return sets
