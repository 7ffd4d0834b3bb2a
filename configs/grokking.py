"""Modular addition over seeds and weight decay, with spectra over training. docs/sweeps.md lists the keys."""

from jaxbil import ConfigError, GrokkingConfig


def get_config(variant: str | None = None) -> GrokkingConfig:
    match variant:
        case None:
            return GrokkingConfig()

        case "quick":
            return GrokkingConfig(
                modulus=17,
                train_share=0.75,
                seeds=(0, 1),
                weight_decay=(0.0, 1.0),
                epochs=600,
                learning_rate=0.02,
                width=48,
                snapshots=12,
            )
    raise ConfigError(f"grokking.py has no variant {variant!r}. Choose from: quick.")
