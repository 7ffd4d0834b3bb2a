"""The settings of the challenge task."""

from pydantic import Field

from jaxbil.experiments.vision.config import VisionConfig


class ChallengeConfig(VisionConfig):
    """The target is the first training image of the class `target`, and `threshold` the cosine to pass."""

    target: str | int = "1"
    threshold: float = Field(default=0.6, gt=0, lt=1)
