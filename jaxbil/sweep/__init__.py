"""The sweep engine: any model, over any grid of seeds and numeric settings."""

from jaxbil.sweep.engine import Trained, train
from jaxbil.sweep.folder import RunFolder
from jaxbil.sweep.task import Task, grid

claim = RunFolder.claim

__all__ = ["Task", "Trained", "claim", "grid", "train"]
