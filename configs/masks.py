"""Adversarial masks from the weights, against random ones. docs/vision.md lists the keys."""

from jaxbil import ConfigError, MaskConfig


def get_config(variant: str | None = None) -> MaskConfig:
    match variant:
        case None:
            return MaskConfig()

        case "quick":
            return MaskConfig(
                dataset="mnist_sample", seeds=(42, 43), epochs=10, batch_size=250, learning_rate=4e-3, width=32
            )
    raise ConfigError(f"masks.py has no variant {variant!r}. Choose from: quick.")
