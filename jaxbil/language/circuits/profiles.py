"""All that the explorer says of some features, put together from a sample."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from jaxbil.language.circuits.eigenpairs_refit import Refit
from jaxbil.language.circuits.held_out import Scorer
from jaxbil.language.circuits.outputs import STRONGEST_SHARE, Directions
from jaxbil.language.circuits.own_metric import InputMoments, own_centre
from jaxbil.language.circuits.profiles_drivers import DriverFinder, Drivers
from jaxbil.language.circuits.profiles_firings import Activity, Firings, activity
from jaxbil.language.circuits.sample import Sample
from jaxbil.language.circuits.sample_split import Split
from jaxbil.language.circuits.site import Site
from jaxbil.language.circuits.site_quadratic import quadratics
from jaxbil.language.circuits.views import EIGENVALUES, View, Viewer
from jaxbil.runtime.resources import cpu_cores, in_threads
from jaxbil.tensor.metric import MetricPairs, eigenpairs_in
from jaxbil.tensor.spectrum import Spectrum

T = TypeVar("T")

_ACTIVE_AT_ENDS = 512


class Profile(NamedTuple):
    """Of one output, or of several along a first axis.

    Attributes:
        weights, own: its eigenvectors from the weights alone, and in its own metric.
        r: the scores on held-out documents, in the order of `scores.COLUMNS`.
        halves: how many tokens chose, and how many scored. The second is zero if there were too few to hold any out.
        drivers: None without an input SAE.
    """

    activity: Activity
    weights: View
    own: View
    r: np.ndarray
    halves: np.ndarray
    drivers: Drivers | None


class Profiler:
    """`spectrum` has every output. A site with a fit needs its `refit`."""

    def __init__(self, site: Site, sample: Sample, spectrum: Spectrum, refit: Refit | None) -> None:
        tokens = sample.tokens
        self._site = site
        self._tokens = tokens
        self._held_out = tokens.held_out
        self._outputs = Firings(sample, tokens.outputs, sample.limits.outputs)
        self._inputs = Firings(sample, tokens.inputs, sample.limits.inputs)
        self._quadratic = quadratics(site)
        self._values, self._vectors = np.asarray(spectrum.values), np.asarray(spectrum.vectors)
        self._weights_centre = np.zeros(site.form.n_inputs) if refit is None else refit.centre

        background = sample.background
        choosing = background[~self._held_out[background]]
        self._everywhere = InputMoments.of(tokens.x[choosing])
        self._score = Scorer(site, tokens, refit)
        self._viewer = Viewer(tokens, background, site.input_decoder, sample.input_counts > 0)
        self._drivers = None if site.inputs is None else DriverFinder(site, tokens)

    def outputs(self, features: Sequence[int], after_each: Callable[[], object] = lambda: None) -> Profile:
        return _stacked(self._output, features, after_each)

    def inputs(self) -> Activity:
        def one(feature: int) -> Activity:
            pairs = self._tokens.inputs.only(self._inputs[feature])
            return activity(pairs, pairs.token, self._tokens.window)

        return _stacked(one, range(len(self._site.input_decoder)))

    def covered_by(self, feature: int, inputs: np.ndarray) -> float:
        """The share that these input features cover, measured as for the listed ones."""
        assert self._drivers is not None
        split = self._split(self._strong(self._outputs[feature]))
        return self._drivers.covered_by(self._quadratic(feature), split, inputs)

    def _output(self, feature: int) -> Profile:
        tokens = self._tokens
        firings = self._outputs[feature]
        strong = self._strong(firings)
        split = self._split(firings)
        quadratic = self._quadratic(feature)

        vectors = self._vectors[feature, :EIGENVALUES]
        weights = MetricPairs(self._values[feature, :EIGENVALUES], vectors, vectors)
        moments = InputMoments.of(tokens.x.take(split.choosing, 0)).shrunk_towards(self._everywhere)
        centre = own_centre(self._site, moments)
        own = eigenpairs_in(quadratic.matrix, np.linalg.cholesky(moments.about(centre)), EIGENVALUES)

        active = tokens.outputs.token[firings]
        return Profile(
            activity=activity(tokens.outputs.only(firings), tokens.outputs.token[strong], tokens.window),
            weights=self._viewer.everywhere(weights, self._weights_centre, active[:_ACTIVE_AT_ENDS]),
            own=self._viewer.where_active(own, centre, active),
            r=self._score(feature, quadratic, split, weights, own, centre, moments),
            halves=np.array([len(split.choosing), len(split.scoring) * split.is_held_out], np.int32),
            drivers=None if self._drivers is None else self._drivers(quadratic, self._split(strong)),
        )

    def _strong(self, firings: np.ndarray) -> np.ndarray:
        """A direction has a value on every token, and counts as active on those where that is highest."""
        if not isinstance(self._site.outputs, Directions) or not len(firings):
            return firings
        values = self._tokens.outputs.value[firings]
        return firings[values >= np.quantile(values, 1 - STRONGEST_SHARE)]

    def _split(self, firings: np.ndarray) -> Split:
        tokens = self._tokens.outputs.token[firings]
        return Split.of(tokens, self._tokens.true[firings], self._held_out[tokens])


def _stacked(
    describe: Callable[[int], T], features: Sequence[int], after_each: Callable[[], object] = lambda: None
) -> T:
    described = []
    with threadpool_limits(1, "blas"):  # a feature on each core is quicker than all cores on one
        for one in in_threads(describe, features, cpu_cores()):
            described.append(one)
            after_each()
    return jax.tree.map(lambda *parts: np.stack(parts), *described)
