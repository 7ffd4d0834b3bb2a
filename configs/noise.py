"""Accuracy, rank and eigenvectors against input noise. docs/vision.md lists the keys."""

from jaxbil import ConfigError, NoiseConfig


def get_config(variant: str | None = None) -> NoiseConfig:
    match variant:
        case None:
            return NoiseConfig()

        case "quick":
            return NoiseConfig(
                dataset="mnist_sample",
                seeds=(42, 43),
                epochs=10,
                batch_size=250,
                learning_rate=4e-3,
                width=32,
                noise=(0.0, 0.25, 0.5),
            )
    raise ConfigError(f"noise.py has no variant {variant!r}. Choose from: quick.")
