"""The sweep engine: any model, over any grid of seeds and numeric settings."""

from jaxbil.storage.workspace import claim
from jaxbil.sweep.engine import Trained, train
from jaxbil.sweep.task import Task, grid

__all__ = ["Task", "Trained", "claim", "grid", "train"]
