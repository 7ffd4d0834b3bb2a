"""Is the image like one target? A task with a known answer. docs/vision.md lists the keys."""

from jaxbil import ChallengeConfig, ConfigError


def get_config(variant: str | None = None) -> ChallengeConfig:
    match variant:
        case None:
            return ChallengeConfig()
        case "unclamped":
            return ChallengeConfig(clamp=False).replace(regimes=["noise", "full"])
        case "original":
            return ChallengeConfig(threshold=0.4, width=64)
        case "quick":
            return ChallengeConfig(
                dataset="mnist_sample", seeds=(42, 43), epochs=10, batch_size=250, learning_rate=4e-3, width=32
            )
    raise ConfigError(f"challenge.py has no variant {variant!r}. Choose from: quick, unclamped, original.")
