"""Eigenvectors across seeds, and truncation, by model size. docs/vision.md lists the keys."""

from jaxbil import ConfigError, SizeConfig


def get_config(variant: str | None = None) -> SizeConfig:
    match variant:
        case None:
            return SizeConfig()

        case "quick":
            return SizeConfig(
                dataset="mnist_sample", seeds=(42, 43), epochs=10, batch_size=250, learning_rate=4e-3, width=(16, 48)
            )
    raise ConfigError(f"sizes.py has no variant {variant!r}. Choose from: quick.")
