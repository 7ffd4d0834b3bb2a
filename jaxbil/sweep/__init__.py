"""The sweep engine: any model, over any grid of seeds and numeric settings."""

from jaxbil.sweep.engine import Trained, train
from jaxbil.sweep.task import Task, grid
from jaxbil.workspace.writer import claim

__all__ = ["Task", "Trained", "claim", "grid", "train"]
