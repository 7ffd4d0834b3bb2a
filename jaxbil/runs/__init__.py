"""A finished run, opened for analysis."""

from jaxbil.runs.loading import load_runs
from jaxbil.runs.run import Runs

__all__ = ["Runs", "load_runs"]
