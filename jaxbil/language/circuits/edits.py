"""Changes to the real MLP that follow from its quadratic form."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.circuits.forms import ExactForm, FittedForm
from jaxbil.language.circuits.search import product_terms
from jaxbil.language.circuits.shares import random_vectors
from jaxbil.language.circuits.site import Site
from jaxbil.language.model.block import Edit
from jaxbil.language.model.parts import NO_NORM, Norm, part
from jaxbil.language.model.transformer import Transformer, with_added_units
from jaxbil.language.outliers import sparing_outliers
from jaxbil.tensor.arrays import as_floats
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.metric import MetricPairs


@part
class _Add:
    """Adds `term(x - centre) * direction`, where x is the MLP's input. After a `norm`, it takes that norm's scale."""

    term: Interaction
    centre: Array
    direction: Array
    norm: Norm

    def __call__(self, value: Array, earlier: Mapping[str, Array]) -> Array:
        size = self.term(earlier["mlp-in"] - self.centre)
        if self.norm.kind != "none":
            size *= self.norm.scale(earlier["mlp-raw"])
        return value + size * self.direction


def can_edit(site: Site, feature: int) -> bool:
    readout, decoder = _rows(site, feature)
    return bool(abs(readout @ decoder) > 1e-3 * np.linalg.norm(readout) * np.linalg.norm(decoder))


def applied(site: Site, edit: Edit) -> Transformer:
    """A copy of the model with that edit. A bilinear model takes it into its weights, and so can be saved."""
    if isinstance(site.mlp, FittedForm) or not site.lm.config.can_fold_edits:
        return site.lm.with_edit(edit.point, site.layer, edit.change, first_token=edit.first_token)
    assert isinstance(edit.change, _Add)
    term = edit.change.term
    return with_added_units(
        site.lm, site.layer, Interaction(term.left, term.right, edit.change.direction[:, None] * term.out)
    )


def scaling_pairs(site: Site, feature: int, pairs: int | MetricPairs, scale: float, controls: int = 0) -> list[Edit]:
    """The edit that multiplies the terms of some pairs by `scale`, and then its controls, which have random vectors.

    `pairs` is a number of leading eigenpairs of the weights, or those of a view that was chosen with text.
    With a fit, the terms are about the mean input and keep their mean, and a control's vary as much. A view's also lack
    their linear part, as when they were scored. Without a fit, a control has the same eigenvalues.
    """
    mlp = site.mlp
    direction = (scale - 1) * _writer(site, feature)
    if isinstance(pairs, MetricPairs):
        values, true_vectors = pairs.values, pairs.vectors
    else:
        spectrum = decompose(site.form.select(feature), pairs, tolerance=1e-4, progress=False)
        values, true_vectors = np.asarray(spectrum.values[0]), np.asarray(spectrum.vectors[0])
    choices = [true_vectors, *(random_vectors(true_vectors.shape, seed) for seed in range(controls))]
    if isinstance(mlp, ExactForm):
        return [_adding(site, Interaction(vectors, vectors, values[None]), direction) for vectors in choices]

    terms_of = mlp.whitening.terms if isinstance(pairs, MetricPairs) else functools.partial(_centred_squares, mlp)
    edits, spreads = [], []
    for vectors in choices:
        terms, slopes, means = terms_of(vectors)
        spreads.append(np.std(values @ np.asarray(terms)))
        weights = values[None] * spreads[0] / (spreads[-1] or 1)
        term = Interaction(vectors, vectors, weights, -weights @ slopes, -weights @ means)
        edits.append(_adding(site, term, direction, mlp.centre))
    return edits


def _centred_squares(mlp: FittedForm, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `Whitening.terms`, but they keep their linear part."""
    squares = (vectors @ (mlp.inputs - mlp.centre).T) ** 2
    return squares - squares.mean(1, keepdims=True), np.zeros_like(vectors), squares.mean(1)


def scaling_whole_fit(site: Site, mlp: FittedForm, feature: int, scale: float, controls: int = 0) -> list[Edit]:
    """The edit that multiplies all that the fit says of the feature, about its mean, by `scale`; then its controls.

    A control writes the same amounts in a random direction.
    """
    form = site.form.select(feature)
    constant = (0 if form.constant is None else form.constant) - form(mlp.inputs).mean(0)
    term = dataclasses.replace(form, constant=constant)
    direction = (scale - 1) * _writer(site, feature)
    random = [np.linalg.norm(direction) * random_vectors((1, len(direction)), seed)[0] for seed in range(controls)]
    return [_adding(site, term, one) for one in (direction, *random)]


def removing_product(site: Site, a: Any, b: Any, keep: Iterable[Any]) -> Edit:
    """The edit after which the MLP no longer multiplies the input's part along `a` by its part along `b`.

    Those parts are coordinates in a basis that begins with `a`, `b` and `keep`, and is orthogonal to them otherwise.
    """
    terms = product_terms(site.mlp.interaction, a, b)
    basis = np.stack([as_floats("Each direction", row, width=len(terms)) for row in (a, b, *keep)]).astype(np.float64)
    first, second = np.linalg.pinv(basis, rtol=1e-6).T[:2]
    change = _Add(Interaction([first], [second], [[1.0]]), jnp.zeros(len(terms)), jnp.asarray(-terms), NO_NORM)
    return _edit(site, "mlp-raw", change)


def _adding(site: Site, term: Interaction, direction: np.ndarray, centre: np.ndarray | None = None) -> Edit:
    centre = np.zeros(term.n_inputs) if centre is None else centre
    norm = site.block.after_mlp if site.is_behind_norm else NO_NORM
    change = _Add(term, jnp.asarray(centre), jnp.asarray(direction), norm)
    return _edit(site, site.outputs.point, change)


def _edit(site: Site, point: str, change: _Add) -> Edit:
    """A fit says nothing of the tokens that it left out. An exact form holds on all of them."""
    if isinstance(site.mlp, ExactForm):
        return Edit(point, change)
    return sparing_outliers(point, change, site.limits, site.block.after_mlp)


def _writer(site: Site, feature: int) -> np.ndarray:
    """The step along the feature's decoder that raises it by 1."""
    if not can_edit(site, feature):
        raise InputError(f"Feature {feature}'s encoder does not read what its decoder writes. Choose another feature.")
    readout, decoder = _rows(site, feature)
    return decoder / (readout @ decoder)


def _rows(site: Site, feature: int) -> tuple[np.ndarray, np.ndarray]:
    outputs = site.outputs
    return np.asarray(outputs.readout[feature], np.float64), np.asarray(outputs.decoder[feature], np.float64)
