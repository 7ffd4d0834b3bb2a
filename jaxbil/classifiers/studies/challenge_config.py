"""The settings of the challenge task."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from jaxbil.classifiers.studies.vision.study_config import VisionConfig


class ChallengeConfig(VisionConfig):
    """The target is the first training image of the class `target`, and `threshold` the cosine to pass.

    With `clamp`, a noisy training image is cut back to [0, 1], as in the reproduction study's code.
    """

    target: str | int = "1"
    threshold: float = Field(default=0.6, gt=0, lt=1)
    clamp: bool = True

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not any(regime.noise for regime in self.regimes.values()):
            idle["clamp"] = "without noise. Add a regime that has some"
        return idle

    @field_validator("layers", "keep")
    @classmethod
    def _left_at_default(cls, value: Any, info: ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise ValueError("the challenge task reads the final weights of one layer. Use vision.py for this.")
        return value
