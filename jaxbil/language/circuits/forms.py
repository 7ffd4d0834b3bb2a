"""The two kinds of quadratic form that stand for an MLP: a bilinear MLP's own, and a fit of any other."""

import dataclasses
import functools
import logging

import jax.numpy as jnp
import numpy as np

from jaxbil.errors import InputError, NotQuadraticError
from jaxbil.language import outliers
from jaxbil.language.circuits.whitening import Whitening
from jaxbil.language.model.parts import Norm
from jaxbil.language.model.transformer import Transformer, parts_of, why_not_quadratic
from jaxbil.language.passes import ForwardPass, checked_context
from jaxbil.language.quadratic.fit import QuadraticFit, require_fit_of, require_usable, text_of
from jaxbil.language.text.documents import NO_HASHES
from jaxbil.language.text.tokens import Rows
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

REFIT_TOKENS_PER_INPUT = 32

_TINY_GAIN = 1e-30


@dataclasses.dataclass(frozen=True)
class Activations:
    """[tokens, width]: the MLP's input and its own output, on some of the fit's text."""

    x: np.ndarray
    raw: np.ndarray


class ExactForm:
    """A bilinear MLP, which is its form on every input. It has the attributes that a `FittedForm` describes."""

    def __init__(self, lm: Transformer, layer: int, context: int | None) -> None:
        if (cause := why_not_quadratic(lm, layer)) is not None:
            raise NotQuadraticError(
                f"{cause}, so the MLP is not exactly quadratic. Pass fit=jaxbil.fit_quadratic(lm, layer, text)."
            )
        self.interaction = lm.interaction(layer)
        self.context = checked_context(lm, context)
        self.limits = outliers.NO_LIMITS  # until the analysed text sets them
        self.seen = NO_HASHES
        self.centre = np.zeros(lm.config.d_model)
        self.has_views = False


class FittedForm:
    """A fit, which is near the MLP on text like its own. What it predicts stands beside the best linear map.

    Attributes:
        interaction: from the MLP's input to its output, before any norm that follows it.
        context: how many tokens of each document are read.
        limits: the largest sizes of a token that counts.
        seen: the hashes of the documents on which no score may rest.
        centre: the input about which eigenpairs are taken.
        has_views: whether pairs are also chosen on the fit's text, as they are for directions.
    """

    def __init__(self, lm: Transformer, layer: int, fit: QuadraticFit, forward: ForwardPass, has_views: bool) -> None:
        if not isinstance(fit, QuadraticFit):
            raise InputError(f"fit must come from fit_quadratic or load_quadratic; got {type(fit).__name__}.")
        if fit.layer is None:
            raise InputError("That fit is of plain weights. Fit the model itself, with fit_quadratic(lm, layer, text).")
        if fit.layer != layer:
            raise InputError(f"That fit is of layer {fit.layer}. Give one of this model's layer {layer}.")
        require_usable(fit)
        require_fit_of(lm, fit)
        self.fit = fit
        self.approximation = fit._approximation
        self.interaction = on_outputs_of(parts_of(lm).block(layer).mlp_norm, fit.form)
        self.context = text_of(fit).context
        self.limits = self.approximation.limits
        self.seen = text_of(fit).hashes
        self.has_views = has_views
        self._layer = layer
        self._forward = forward

    def linear_output(self, readout: np.ndarray, x: np.ndarray) -> np.ndarray:
        """What the best linear map gives along one direction of its output."""
        linear = self.fit.linear
        return x @ (readout @ np.asarray(linear.weight)) + readout @ np.asarray(linear.constant)

    @functools.cached_property
    def activations(self) -> Activations:
        return Activations(*self._read(text_of(self.fit).rows, ["mlp-in", "mlp-raw"]))

    @functools.cached_property
    def inputs(self) -> np.ndarray:
        """[tokens, width]. Linear terms alone need fewer tokens than the views do."""
        if self.has_views:
            return self.activations.x
        rows = text_of(self.fit).rows.first(REFIT_TOKENS_PER_INPUT * self.interaction.n_inputs)
        return self._read(rows, ["mlp-in"])[0]

    def _read(self, rows: Rows, points: list[str]) -> list[np.ndarray]:
        _log.info("Collecting the MLP's inputs on the fit's text, for the linear terms and the edits.")
        return list(
            map(np.concatenate, zip(*self._forward.counted(rows, self._layer, self.limits, points), strict=True))
        )

    @functools.cached_property
    def whitening(self) -> Whitening:
        return Whitening(self.inputs)

    @functools.cached_property
    def centre(self) -> np.ndarray:
        return self.inputs.mean(0, np.float64)


def on_outputs_of(norm: Norm, form: Interaction) -> Interaction:
    """The same function of the norm's outputs, without the direction in which a LayerNorm's output never moves.

    The weights along that direction change nothing in the model, but would change the eigenpairs.
    """
    if norm.kind != "layer":
        return form
    gain = np.asarray(norm.gained(jnp.ones(form.n_inputs)), np.float64)
    normal = 1 / np.where(gain == 0, _TINY_GAIN, gain)
    normal /= np.linalg.norm(normal)
    bias = np.asarray(norm.affine(jnp.zeros(form.n_inputs)), np.float64)
    fixed = normal * (normal @ bias)  # every input's part along that direction

    left, right, out = (np.asarray(factor, np.float64) for factor in (form.left, form.right, form.out))
    linear = out @ ((left @ fixed)[:, None] * right + (right @ fixed)[:, None] * left)
    if form.linear is not None:
        linear += np.asarray(form.linear)

    def without_normal(rows: np.ndarray) -> np.ndarray:
        return (rows - np.outer(rows @ normal, normal)).astype(form.left.dtype)

    return Interaction(without_normal(left), without_normal(right), form.out, without_normal(linear), form(fixed))
