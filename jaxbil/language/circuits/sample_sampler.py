"""Collecting the explorer's sample, batch by batch."""

import numpy as np

from jaxbil.language.circuits.sample import Limits, Sample, Tokens, room_for
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.site_observation import Observation
from jaxbil.language.circuits.tally_examples import lots, windows
from jaxbil.language.text.tokens import Batch
from jaxbil.runtime.resources import release_free_memory

_SLACK = 1.25  # how far the sample outgrows its room before it is thinned


class Sampler:
    """Adds batches of text to a sample. A `saved` one may be continued."""

    def __init__(self, site: Site, saved: Sample | None = None) -> None:
        self._site = site
        inputs = site.input_features
        self._parts = [] if saved is None else [saved.tokens]
        self._limits = Limits.of_nothing(site.form.n_outputs, inputs) if saved is None else saved.limits
        self._input_counts = np.zeros(inputs, np.int64) if saved is None else saved.input_counts
        self._thinned_to = 0 if saved is None else int(saved.thinned_to)
        self._is_part = False

    @property
    def state(self) -> Sample:
        if len(self._parts) > 1:
            # Batches, and then the parts, leave holes that are too small for a copy of the whole sample.
            release_free_memory()
            self._parts = [Tokens.joined(self._parts)]
            release_free_memory()
        return Sample(self._parts[0], self._limits, self._input_counts, np.array(self._thinned_to))

    def add(self, batch: Batch, seen: Observation) -> None:
        tokens = tokens_of(self._site, seen)
        self._input_counts += np.bincount(tokens.inputs.feature, minlength=len(self._input_counts))
        self._admit(tokens)

    def brief(self) -> Limits:
        """Limits only fall, so a part that is collected within these holds all that the sample will admit."""
        return self._limits

    def begin_part(self, brief: Limits) -> None:
        self._parts = []
        self._limits = brief
        self._input_counts = np.zeros_like(self._input_counts)
        self._is_part = True

    def part(self) -> tuple[list[Tokens], np.ndarray]:
        return self._parts, self._input_counts

    def merge(self, part: tuple[list[Tokens], np.ndarray]) -> None:
        """Batch by batch, so that the sample is thinned just when one host would thin it."""
        batches, input_counts = part
        self._input_counts += input_counts
        for tokens in batches:
            self._admit(tokens)

    def _admit(self, tokens: Tokens) -> None:
        self._parts.append(tokens.only(self._limits.admit(tokens)))
        if not self._is_part and sum(map(len, self._parts)) > _SLACK * max(room_for(self._parts), self._thinned_to):
            thinned = self.state.thinned()
            self._parts = [thinned.tokens]
            self._limits = thinned.limits
            self._thinned_to = len(thinned.tokens)
            release_free_memory()


def tokens_of(site: Site, seen: Observation) -> Tokens:
    """The counted tokens of a batch."""
    batch = seen.batch
    rows, length = batch.tokens.shape
    documents = batch.first_document + np.arange(rows)
    return Tokens(
        x=np.asarray(seen.reading["mlp-in"]),
        scale=site.scale(seen.reading)[:, 0],
        input_scale=seen.input_scale,
        input_shift=seen.input_shift,
        window=windows(batch, np.arange(batch.tokens.size)),
        document=documents.repeat(length),
        lot=lots(batch),
        outputs=seen.outputs._replace(feature=seen.outputs.feature.astype(np.int32)),
        true=site.outputs.true_values(seen.reading, seen.outputs),
        inputs=seen.inputs,
    ).only(batch.counted.ravel())
