"""Fitting any number of a language model's MLPs in the same passes over the text."""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Sequence

import jax
from tqdm import tqdm

from jaxbil.errors import DataError, InputError
from jaxbil.language import memory
from jaxbil.language.memory import FLOAT_BYTES, Need
from jaxbil.language.model.parts import Feedforward
from jaxbil.language.model.stream import Parts
from jaxbil.language.model.transformer import Transformer, parts_of, why_not_quadratic
from jaxbil.language.outliers import Outliers
from jaxbil.language.passes import Reader
from jaxbil.language.quadratic import regression
from jaxbil.language.quadratic.approximation import Approximation
from jaxbil.language.quadratic.fitting import SIDES, sum_over_text
from jaxbil.language.quadratic.regression import Sums
from jaxbil.language.text.documents import FEWEST_DOCUMENTS, Sample
from jaxbil.runtime import backends, hosts
from jaxbil.storage.stage import Stage

_log = logging.getLogger(__name__)

# Tokens for each number that is fitted for an output.
FEWEST_PER_UNKNOWN = 2
USUAL_PER_UNKNOWN = 32


def usual_tokens(mlp: Feedforward) -> int:
    return USUAL_PER_UNKNOWN * regression.unknowns(mlp)


def require_tokens(mlp: Feedforward, tokens: int, remedy: str) -> None:
    unknowns = regression.unknowns(mlp)
    if tokens < FEWEST_PER_UNKNOWN * unknowns:
        raise DataError(
            f"Too little text for the fit: it would get {tokens:,} tokens to find {unknowns:,} coefficients for each "
            f"output. It needs at least {FEWEST_PER_UNKNOWN * unknowns:,}, and does best with {usual_tokens(mlp):,}. "
            f"{remedy}"
        )


def check_fit(
    lm: Transformer, layers: Sequence[int], sample: Sample, remedy: str, memory_budget: float | None = None
) -> None:
    """Refuse, before any long work, a fit that has too few tokens or does not fit in memory."""
    mlps = [parts_of(lm).block(layer).mlp for layer in layers]
    sample.census.require(FEWEST_DOCUMENTS, "The text for the fit")
    cut = f"Each document is read up to {sample.context} tokens. {sample.census.left_out()}"
    require_tokens(mlps[0], sample.tokens, cut + remedy)
    for layer, mlp in zip(layers, mlps, strict=True):
        if mlp.is_quadratic and (cause := why_not_quadratic(lm, layer)):
            raise InputError(f"{cause}, which a bilinear MLP's own form would miss. Fit the model without that edit.")
        for edit in parts_of(lm).edits[layer]:
            if edit.point in SIDES:
                raise InputError(
                    f"Layer {layer} has an edit of {edit.point}, which a form of its weights would miss. "
                    "Fit the model without that edit."
                )
    needs = fit_needs(parts_of(lm), len(layers), sample.context)
    memory.require_room(f"Fitting {len(layers)} of these layers at once", needs, memory_budget, "Choose fewer layers")


def fit_needs(parts: Parts, layers: int, context: int) -> list[Need]:
    """For that many layers at once."""
    mlp = parts.block(0).mlp
    sums = regression.sums_bytes(mlp)
    unknowns = regression.unknowns(mlp)
    width = parts.layout.embedding.tokens.shape[1]
    fit = FLOAT_BYTES * (3 * mlp.down.weight.size + 2 * width**2)
    tokens = max(context, backends.current().batch_tokens)
    summing = 2 * sums + 6 * FLOAT_BYTES * tokens * (unknowns + width)
    return [
        memory.of_weights("the model", parts.weights),
        Need("the sums", layers * sums, 3 * layers * sums),  # with the copies that saving makes
        Need("the fits", layers * fit, layers * fit),
        Need(memory.WORKING_MEMORY, max(summing, memory.model_working_bytes(parts, tokens, context))),
        Need("solving", host=32 * unknowns**2),
    ]


def fit_layers(
    lm: Transformer, layers: Sequence[int], sample: Sample, stage: Stage | None = None, progress: bool = True
) -> dict[int, Approximation]:
    """With a `stage`, the pass resumes, and the layers that it holds already are not fitted again.

    Several hosts call this together, and all get the fits. Only the lead reads and writes the stage.
    """

    def saved_fit(layer: int) -> Approximation | None:
        saved = None if stage is None else layer_stage(stage, layer).latest_record(Approximation)
        return None if saved is None else saved[1]

    def solve(layer: int, sums: Sums, outliers: Outliers) -> Approximation:
        mlp = parts_of(lm).block(layer).mlp
        approximation = regression.solve(mlp, sums, lm.interaction(layer) if mlp.is_quadratic else None)
        approximation = dataclasses.replace(approximation, outliers=outliers)
        if stage is not None:
            layer_stage(stage, layer).save_record(approximation)
        return approximation

    fitted = {}
    for layer in layers:
        if (saved := hosts.from_lead(functools.partial(saved_fit, layer))) is not None:
            fitted[layer] = saved
    if fitted:
        _log.info("Reusing the fit of layer%s %s.", "s" * (len(fitted) > 1), ", ".join(map(str, fitted)))
    if missing := sorted(set(layers) - set(fitted)):
        mlp = parts_of(lm).block(missing[0]).mlp
        is_short = sample.tokens < usual_tokens(mlp) and not mlp.is_quadratic
        shortfall = f" The fit does best with {usual_tokens(mlp):,}." if is_short else ""
        _log.info("Fitting on %s tokens.%s", f"{sample.tokens:,}", shortfall)
        sums_stage = None if stage is None else stage / "sums"
        sums, found = sum_over_text(Reader(lm), missing, sample.rows(), sums_stage, progress)
        for layer in tqdm(missing, "Solving", unit="layer", delay=2, disable=not progress):
            fitted[layer] = hosts.from_lead(functools.partial(solve, layer, sums.pop(layer), found[layer]))
        if sums_stage is not None and hosts.is_lead():
            shutil.rmtree(sums_stage.path, ignore_errors=True)
    return {layer: jax.device_put(fitted[layer]) for layer in layers}


def layer_stage(stage: Stage, layer: int) -> Stage:
    return stage / f"layer-{layer}"
