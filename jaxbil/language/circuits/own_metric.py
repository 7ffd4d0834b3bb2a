"""A feature's own metric: the moments of the MLP's input on the tokens where that feature is active."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from jaxbil.errors import InputError
from jaxbil.language.circuits.site import Observation, Site, quadratics
from jaxbil.language.circuits.whitening import InputMoments
from jaxbil.language.text.entries import Entry
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum


def is_centred(site: Site) -> bool:
    """A pure quadratic form stays pure. Any other needs a linear term anyway, and takes its tangent at the mean."""
    return site.form.linear is not None


def own_centre(site: Site, moments: InputMoments) -> np.ndarray:
    """The input about which the eigenpairs are taken."""
    return moments.mean if is_centred(site) else np.zeros_like(moments.mean)


def own_spectrum(site: Site, feature: int, texts: Iterable[Entry], k: int) -> tuple[Spectrum, np.ndarray]:
    """The feature's leading pairs in its metric on these texts, and the centre about which they are taken."""
    moments = _moments(site, feature, texts)
    centre = own_centre(site, moments)
    spectrum = decompose(site.form.select(feature), k, metric=moments.about(centre)[None], progress=False)
    if not is_centred(site):
        return spectrum, centre

    # A spectrum squares `v @ x`, so its affine terms take the tangent and the rest of each `(v @ (x - centre))**2`.
    values, vectors = np.asarray(spectrum.values[0], np.float64), np.asarray(spectrum.vectors[0], np.float64)
    quadratic = quadratics(site)(feature)
    shifts = vectors @ centre
    linear = quadratic.gradient(centre) - 2 * (values * shifts) @ vectors
    constant = quadratic.tangent(centre, np.zeros_like(centre)) + values @ shifts**2
    return dataclasses.replace(spectrum, linear=linear[None], constant=constant[None]), centre


def _moments(site: Site, feature: int, texts: Iterable[Entry]) -> InputMoments:
    own = everywhere = InputMoments.of(np.zeros((0, site.form.n_inputs)))
    for batch in site.batches(texts):
        seen = Observation(site, batch)
        x = np.asarray(seen.reading["mlp-in"])
        own = own.merged(InputMoments.of(x[seen.outputs.token[seen.outputs.feature == feature]]))
        everywhere = everywhere.merged(InputMoments.of(x[seen.counted.ravel()]))
    if not own.tokens:
        raise InputError(f"Feature {feature} is never active on this text, so it has no metric there. Give more text.")
    return own.shrunk_towards(everywhere)
