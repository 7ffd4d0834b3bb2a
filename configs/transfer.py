"""Transfer between MNIST, EMNIST and USPS. docs/vision.md lists the keys and the files needed."""

from jaxbil import ConfigError, TransferConfig


def get_config(variant: str | None = None) -> TransferConfig:
    match variant:
        case None:
            return TransferConfig()

        case "quick":
            return TransferConfig(
                dataset="mnist_sample", seeds=(42, 43), epochs=10, batch_size=250, learning_rate=4e-3, width=32
            )
    raise ConfigError(f"transfer.py has no variant {variant!r}. Choose from: quick.")
