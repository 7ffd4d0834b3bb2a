"""Checks that the interaction matrices and the SAEs describe the model that runs."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
from jax import Array

from jaxbil.language.circuits.dictionaries import Reading, mlp_in_from
from jaxbil.language.circuits.forms import FittedForm
from jaxbil.language.circuits.moments import Moments
from jaxbil.language.circuits.site import Observation, Site
from jaxbil.language.model.block import Block
from jaxbil.language.model.transformer import parts_of
from jaxbil.language.quadratic import errors
from jaxbil.language.saes.sae import SAE
from jaxbil.language.text.documents import draw
from jaxbil.language.text.entries import Entry
from jaxbil.runtime.devices import ByRows
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.spectrum import Spectrum

EXACT_ENOUGH = 1e-3
_FEATURES = 8


@dataclasses.dataclass(frozen=True)
class Faithfulness:
    """docs/language.md describes these measures. Those about an SAE are NaN without it."""

    eigenpair_error: float
    unexplained_out: float
    unexplained_in: float
    lost_through_input: float
    r_through_input: float

    def as_dict(self) -> dict[str, float]:
        return {name: float(value) for name, value in vars(self).items()}


@dataclasses.dataclass(frozen=True)
class FitCheck:
    """A fit's errors on the text that is analysed, as `QuadraticFit.error` names them."""

    unexplained: float
    unexplained_linear: float
    kl: float
    kl_linear: float
    kl_mean: float

    def as_dict(self) -> dict[str, float]:
        return {f"fit_{name}": float(value) for name, value in vars(self).items()}


def fit_check(site: Site, mlp: FittedForm, texts: list[Entry], kl_tokens: int) -> FitCheck:
    """On all of `texts`, as `faithfulness` is, so that a transcoder's error and the fit's can be compared."""
    sample = draw(texts, site.lm.tokenizer, mlp.context, len(texts) * mlp.context)
    found = errors.of_one_layer(site.forward, site.layer, mlp.approximation, sample, kl_tokens)
    return FitCheck(*(found[field.name] for field in dataclasses.fields(FitCheck)))


def faithfulness(site: Site, texts: Iterable[Entry], memory_budget: float | None = None) -> Faithfulness:
    outputs = site.outputs
    features = site.form.n_outputs
    sampled = np.random.default_rng(0).choice(features, min(_FEATURES, features), replace=False)
    spectrum = decompose(site.form.select(sampled), memory_budget=memory_budget, progress=False)
    eigenpairs = Moments.empty(len(sampled), 1)
    rebuilt_in = Moments.empty(site.form.n_inputs, 1)
    rebuilt_out = Moments.empty(site.form.n_inputs, 1)
    through_input = Moments.empty(features, 1)
    for batch in site.batches(texts):
        seen = Observation(site, batch)
        reading = seen.reading
        counted = seen.counted.ravel()
        _add_columns(eigenpairs, *_exact_and_from_eigenpairs(site, reading, spectrum, sampled), counted)
        if (dictionary := outputs.dictionary) is not None:
            rebuilt = _rebuilt(dictionary.on_devices, dictionary.input(reading))
            _add_columns(rebuilt_out, dictionary.target(reading), rebuilt, counted)
        if site.inputs is not None:
            source = site.inputs.input(reading)
            rebuilt = _rebuilt(site.inputs.on_devices, source)
            _add_columns(rebuilt_in, source, rebuilt, counted)
            raw = _through_mlp(site.block, rebuilt, source, point=site.inputs.reads)
            pairs = seen.outputs
            predicted = np.asarray(outputs.values(site.with_raw_output(reading, raw)))[pairs.token, pairs.feature]
            through_input.add(pairs.feature, outputs.true_values(reading, pairs), predicted[:, None])
    r = through_input.correlations()
    return Faithfulness(
        eigenpair_error=float(np.sqrt(np.abs(eigenpairs.unexplained()[0]))),
        unexplained_out=float(rebuilt_out.unexplained()[0]),
        unexplained_in=float(rebuilt_in.unexplained()[0]),
        lost_through_input=float(through_input.unexplained()[0]),
        r_through_input=float(np.nanmean(r)) if np.isfinite(r).any() else np.nan,
    )


def _exact_and_from_eigenpairs(
    site: Site, reading: Reading, spectrum: Spectrum, features: np.ndarray
) -> tuple[Array, Array]:
    """With a fit, "exact" is the fit's value: its distance from the real MLP is measured apart."""
    x = reading["mlp-in"]
    if isinstance(site.mlp, FittedForm):
        reading = site.with_raw_output(reading, site.mlp.interaction(x))
    elif site.lm.in_bfloat16:  # whose rounding would pass for a fault, and hide a real one
        in_float32 = dataclasses.replace(parts_of(site.lm), in_bfloat16=False).block(site.layer)
        reading = site.with_raw_output(reading, _through_mlp(in_float32, x, x, point="mlp-in"))
    predicted = spectrum(x)
    if site.is_scaled:
        predicted = site.scale(reading) * predicted + site.outputs.offset[features]
    return site.outputs.values(reading)[:, features], predicted


def _add_columns(moments: Moments, true: Array, predicted: Array, counted: np.ndarray) -> None:
    """Each column of these [tokens, columns] arrays counts as a feature."""
    true_columns = np.asarray(true)[counted].T
    predicted_columns = np.asarray(predicted)[counted].T
    columns, tokens = true_columns.shape
    moments.add(np.arange(columns).repeat(tokens), true_columns.ravel(), predicted_columns.reshape(-1, 1))


_rebuilt = ByRows(SAE.__call__, apart=True)


@functools.partial(ByRows, static_argnames=["point"])
def _through_mlp(block: Block, rebuilt: Array, source: Array, point: str) -> Array:
    """The real MLP's output from an input SAE's reconstruction."""
    return block.mlp(mlp_in_from(rebuilt, source, point, block))
