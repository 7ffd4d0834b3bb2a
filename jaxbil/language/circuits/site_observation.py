"""One batch as the model and its SAEs see it."""

import functools
from typing import Self

import numpy as np

from jaxbil.language.circuits.dictionaries_active import Active
from jaxbil.language.circuits.site import Site
from jaxbil.language.text.tokens import Batch


class Observation:
    """Several collectors share one, so that the model and each SAE run once.

    In its `batch`, the outlying tokens no longer count.
    """

    def __init__(self, site: Site, batch: Batch) -> None:
        self._site = site
        self.reading = site.read(batch)
        self.batch = batch._replace(counted=site.counted(self.reading, batch.counted))

    @functools.cached_property
    def outputs(self) -> Active:
        return self._site.outputs.active(self.reading, self.batch)

    @functools.cached_property
    def inputs(self) -> Active:
        """There are none without an input SAE."""
        if self._site.inputs is None:
            return Active.empty()
        return self._site.inputs.active(self.reading, self.batch)

    def encoded(self) -> Self:
        """Runs the SAEs now, and not when a collector first asks for their features."""
        _ = self.outputs, self.inputs
        return self

    @property
    def input_scale(self) -> np.ndarray:
        """[tokens]: what a norm multiplies the input features by, on their way to the MLP's input."""
        if self._site.inputs is None:
            return np.ones(self.batch.tokens.size, np.float32)
        return np.asarray(self._site.inputs.scale_at_mlp_in(self.reading, self._site.block))[:, 0]

    @property
    def input_shift(self) -> np.ndarray:
        """[tokens]: the mean that a normalising input SAE adds back, on its way to the MLP's input."""
        if self._site.inputs is None:
            return np.zeros(self.batch.tokens.size, np.float32)
        return np.asarray(self._site.inputs.shift_at_mlp_in(self.reading, self._site.block))[:, 0]
