"""The site of an analysis: one MLP with its form, its outputs and its input SAE, and what a batch shows of them.

It also gives any one output as an explicit `Quadratic`, for the work that is done feature by feature on the host.
"""

import copy
import functools
import logging
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language import outliers
from jaxbil.language.circuits import dictionaries
from jaxbil.language.circuits.dictionaries import Active, Dictionary, Reading
from jaxbil.language.circuits.forms import ExactForm, FittedForm
from jaxbil.language.circuits.outputs import Directions, Outputs, features_of
from jaxbil.language.circuits.positions import ALL, LIKELY, Positions
from jaxbil.language.model.transformer import Transformer, checked_layer, parts_of, require_transformer
from jaxbil.language.passes import ForwardPass
from jaxbil.language.quadratic.fit import QuadraticFit
from jaxbil.language.saes.sae import SAE
from jaxbil.language.text.entries import Entry
from jaxbil.language.text.tokens import Rows, batches
from jaxbil.tensor.arrays import as_python
from jaxbil.tensor.factors import finite_matrix
from jaxbil.tensor.interaction import Interaction, readout_of, symmetric_matrices, with_affine

_log = logging.getLogger(__name__)

BATCH_TOKENS = 4096
_CARRIERS = 4
_MOST_LATENTS = 2**27  # of one batch on one device, where an SAE computes them all


class Site:
    """An MLP, its outputs and its input SAE, checked to belong together.

    Attributes:
        mlp: the MLP as a quadratic form, of one of the two kinds in `forms`.
        outputs: what is explained, of one of the three kinds in `outputs`.
        inputs: the input SAE, if there is one.
        form: from the MLP's input to every output. Behind a norm, an output is `scale * form(x) + offset`, with a
            scale for each token.
        limits: the largest sizes of a token that counts.
        positions: those of the counted tokens on which the outputs are measured.
    """

    def __init__(
        self,
        lm: Transformer,
        layer: int,
        outputs: SAE | Directions,
        sae_in: SAE | None = None,
        point_in: str | None = None,
        *,
        fit: QuadraticFit | None = None,
        context: int | None = None,
        forward: ForwardPass | None = None,
    ) -> None:
        require_transformer(lm)
        self.lm = lm
        self.layer = checked_layer(lm, layer)
        self.block = parts_of(lm).block(self.layer)
        self.forward = forward or ForwardPass(lm, keep=self.layer)
        self.mlp: ExactForm | FittedForm
        if fit is None:
            self.mlp = ExactForm(lm, self.layer, context)
        else:
            self.mlp = FittedForm(lm, self.layer, fit, self.forward, has_views=isinstance(outputs, Directions))
        self.limits = self.mlp.limits
        self.positions = Positions()
        self.outputs, self.inputs = checked_sides(lm, self.layer, outputs, sae_in, point_in)
        self.warnings = [one.warning for one in self.dictionaries if one.warning is not None]
        for warning in self.warnings:
            _log.warning(warning)

        self.raw_point = dictionaries.raw_point(self.block)
        self.is_behind_norm = self.outputs.point != self.raw_point
        self.is_scaled = self.is_behind_norm or self.outputs.is_scaled
        readout = self.outputs.readout
        self.raw_readout = self.block.after_mlp.gained(readout) if self.is_behind_norm else readout
        self.form = self.mlp.interaction.compose(after=self.raw_readout)
        if not self.is_scaled:
            constant = self.outputs.offset + (0 if self.form.constant is None else self.form.constant)
            self.form = with_affine(self.form, self.form.linear, constant)
        finite_matrix("The MLP's weight", self.form.left + self.form.right)
        finite_matrix("The MLP's projection", self.mlp.interaction.out)

        read_by_saes = [one.reads for one in self.dictionaries]
        self._sized = ("resid-pre", self.raw_point, "mlp-out")
        self.points = tuple(dict.fromkeys(["mlp-in", *self._sized, self.outputs.point, *read_by_saes]))

    def counting(self, limits: np.ndarray, positions: Positions) -> "Site":
        site = copy.copy(self)
        site.limits, site.positions = limits, positions
        return site

    @property
    def dictionaries(self) -> list[Dictionary]:
        return [one for one in (self.outputs.dictionary, self.inputs) if one is not None]

    @property
    def input_features(self) -> int:
        return 0 if self.inputs is None else len(self.inputs.sae.weights()["decoder"])

    @functools.cached_property
    def input_decoder(self) -> np.ndarray:
        """The input features as directions of the MLP's input. There are none without an input SAE."""
        if self.inputs is None:
            return np.zeros((0, self.form.n_inputs))
        return dictionaries.decoder_at_mlp_in(self.inputs, self.block)

    def feature(self, index: Any) -> int:
        return checked_feature(index, self.form.n_outputs)

    def batches(self, texts: Iterable[Entry], skip: int = 0, size: int | None = None) -> Iterator[Rows]:
        """`size` is the tokens of a batch on each device."""
        count = jax.local_device_count()
        # The documents of a larger batch pack more tightly, which pays where all layers run on them.
        size = size or batch_tokens(max(self.form.n_outputs, self.input_features)) * (
            1 + (self.positions.kind == LIKELY)
        )
        return batches(texts, self.lm.tokenizer, self.mlp.context, size * count, skip=skip, multiple=count)

    def read(self, batch: Rows) -> Reading:
        return dict(zip(self.points, self.forward.values(batch, self.layer, self.points), strict=True))

    def counted(self, reading: Reading, counted: np.ndarray) -> np.ndarray:
        """Those of the reading's `counted` tokens that are not outlying."""
        sizes = np.asarray(outliers.sizes_of(*(reading[point] for point in self._sized)))
        return outliers.counted_within(self.limits, sizes.reshape(*counted.shape, -1), counted)

    def with_raw_output(self, reading: Reading, raw: Array) -> Reading:
        """The reading as it would be if the MLP had given `raw`."""
        return {**reading, self.raw_point: raw, "mlp-out": self.block.after_mlp(raw)}

    def scale(self, reading: Reading) -> np.ndarray:
        """[tokens, 1]."""
        scale = self.outputs.scale(reading)
        return np.asarray(scale * self.block.after_mlp.scale(reading["mlp-raw"]) if self.is_behind_norm else scale)


def batch_tokens(features: int) -> int:
    """The tokens of a batch on each device, when the wider SAE has that many `features`."""
    return min(BATCH_TOKENS, _MOST_LATENTS >> (features - 1).bit_length())


def checked_feature(index: Any, count: int) -> int:
    index = as_python(index)
    if type(index) is not int:
        raise InputError(f"A feature is a whole number, an int from 0 to {count - 1}; got {reprlib.repr(index)}.")
    if not 0 <= index < count:
        raise InputError(f"The outputs are features 0 to {count - 1}; got {index!r}.")
    return index


def checked_sides(
    lm: Transformer, layer: int, outputs: SAE | Directions, sae_in: SAE | None, point_in: str | None
) -> tuple[Outputs, Dictionary | None]:
    """The outputs and the input SAE. This needs no fit, so it can refuse them before one is made."""
    if point_in is not None:
        dictionaries.checked_point_in(lm.config.layout.blocks[layer], point_in)
    inputs = None if sae_in is None else dictionaries.input_dictionary(lm, layer, sae_in, point_in)
    if isinstance(outputs, Directions):
        return outputs, inputs
    return features_of(dictionaries.output_dictionary(lm, layer, outputs)), inputs


class Observation:
    """One batch as the model and its SAEs see it. Several collectors share one, so that each of those runs once.

    Its `counted` tokens are those of the batch, or else those `among` them, less the outlying ones.
    """

    def __init__(self, site: Site, batch: Rows, among: np.ndarray | None = None) -> None:
        self._site = site
        self.reading = site.read(batch)
        self.batch = batch
        self.counted = site.counted(self.reading, batch.counted if among is None else among)

    @functools.cached_property
    def outputs(self) -> Active:
        """At the site's positions."""
        site = self._site
        pairs = site.outputs.active(self.reading, self.counted)
        if site.positions.kind == ALL:
            return pairs
        return pairs.only(
            site.positions.chosen(site.forward, self.batch)[pairs.token, site.positions.column(pairs.feature)]
        )

    @functools.cached_property
    def inputs(self) -> Active:
        """There are none without an input SAE."""
        if self._site.inputs is None:
            return Active.empty()
        return self._site.inputs.active(self.reading, self.counted)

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


class Quadratic(NamedTuple):
    """One output. On a token with that `scale`, it is `scale * (x @ matrix @ x + linear @ x + constant) + offset`."""

    matrix: np.ndarray
    linear: np.ndarray
    constant: float
    offset: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Before the scale and the offset."""
        return np.sum((x @ self.matrix + self.linear) * x, -1) + self.constant

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return 2 * x @ self.matrix + self.linear

    def tangent(self, centre: np.ndarray, x: np.ndarray) -> np.ndarray:
        """With z = x - centre, the function is this plus `z @ matrix @ z`."""
        slope = self.gradient(centre)
        return x @ slope + (self(centre) - centre @ slope)

    def output(self, unscaled: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return scale * unscaled + self.offset


def _unit_weights(form: Interaction) -> Callable[[int], np.ndarray]:
    """A function from an output's number to the weight of each hidden unit in it, [1, hidden]."""
    if (readout := readout_of(form)) is None:
        out = np.asarray(form.out)
        return lambda feature: out[feature, None]
    after, inner = np.asarray(readout.after), np.asarray(readout.inner)
    return lambda feature: after[feature, None] @ inner


class Carriers(NamedTuple):
    """The `neurons` that give most of the form's curvature along each eigenvector, and their `shares` of it."""

    neurons: np.ndarray
    shares: np.ndarray


def carriers(site: Site) -> Callable[[int, np.ndarray], Carriers]:
    """A function of an output's number and of its eigenvectors' duals. A neuron may work against the others."""
    left, right = np.asarray(site.form.left), np.asarray(site.form.right)
    weights = _unit_weights(site.form)

    def of_output(feature: int, duals: np.ndarray) -> Carriers:
        duals = duals.astype(left.dtype)
        parts = weights(feature) * (duals @ left.T) * (duals @ right.T)
        neurons = np.argsort(-np.abs(parts), axis=1, kind="stable")[:, :_CARRIERS]
        totals = parts.sum(1, keepdims=True)
        shares = np.take_along_axis(parts, neurons, 1) / np.where(totals == 0, np.nan, totals)
        return Carriers(neurons.astype(np.int32), shares)

    return of_output


def quadratics(site: Site) -> Callable[[int], Quadratic]:
    """A function from an output's number to its `Quadratic`."""
    form = site.form
    columns = form.left.T
    weights = _unit_weights(form)
    shape = (form.n_outputs, form.n_inputs)
    linear = np.zeros(shape, form.left.dtype) if form.linear is None else np.asarray(form.linear)
    zeros = np.zeros(form.n_outputs)
    constant = zeros if form.constant is None else np.asarray(form.constant)
    offset = np.asarray(site.outputs.offset) if site.is_scaled else zeros  # or else the constant holds it

    def quadratic(feature: int) -> Quadratic:
        matrix = np.asarray(symmetric_matrices(columns, form.right, weights(feature)))[0]
        return Quadratic(matrix, linear[feature], float(constant[feature]), float(offset[feature]))

    return quadratic
