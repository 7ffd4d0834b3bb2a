"""Which classifier to report on."""

from jaxbil.experiments.config import PathText, Settings


class ClassifierConfig(Settings):
    """`checkpoint` and `residual` are as for `load_classifier`. `dataset` supplies the test images."""

    checkpoint: PathText
    dataset: PathText
    residual: bool = False
