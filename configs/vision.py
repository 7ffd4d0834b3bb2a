"""Bilinear image classifiers: four regularisation regimes by five seeds. docs/vision.md lists the keys."""

from jaxbil import ConfigError, VisionConfig


def get_config(variant: str | None = None) -> VisionConfig:
    match variant:
        case None:
            return VisionConfig()
        case "fashion":
            return VisionConfig(dataset="fashion_mnist")
        case "quick":
            return VisionConfig(
                dataset="mnist_sample",
                seeds=(42, 43),
                epochs=20,
                batch_size=250,
                learning_rate=4e-3,
                width=64,
            )
    raise ConfigError(f"vision.py has no variant {variant!r}. Choose from: quick, fashion.")
