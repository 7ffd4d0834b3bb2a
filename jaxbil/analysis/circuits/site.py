"""One MLP with its SAEs, checked to belong together."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbil.analysis.passes import Reader
from jaxbil.data.tokens import Batch, batches
from jaxbil.errors import InputError, NotQuadraticError, suggest
from jaxbil.lm.transformer import Transformer
from jaxbil.models.sae import SAE, sparse_codes
from jaxbil.tensor.arrays import as_python, einsum
from jaxbil.tensor.factors import finite_matrix
from jaxbil.tensor.interaction import Interaction

_log = logging.getLogger(__name__)

INPUT_POINTS = ("mlp-in", "resid-mid")
BATCH_TOKENS = 4096


class Reading(NamedTuple):
    """A batch's activations, each [tokens, width]. `source` is what the input SAE reads."""

    mlp_in: Array
    mlp_out: Array
    source: Array


class Active(NamedTuple):
    """The latents above zero, sorted by feature and then by the token's place in the flattened batch."""

    feature: np.ndarray
    token: np.ndarray
    value: np.ndarray

    def only(self, wanted: np.ndarray) -> "Active":
        return Active(*(column[wanted] for column in self))


class Site:
    """`form` maps the MLP's input to every output feature's pre-activation."""

    def __init__(self, lm: Transformer, layer: int, sae_out: SAE, sae_in: SAE | None, point_in: str | None) -> None:
        if not isinstance(lm, Transformer):
            raise InputError(f"Expected a transformer from load_transformer; got {type(lm).__name__}.")
        mlp = lm.interaction(layer)
        self.warnings: list[str] = []
        self.lm, self.layer, self.sae_out, self.sae_in = lm, layer, sae_out, sae_in
        if point_in is not None and point_in not in INPUT_POINTS:
            raise InputError(f"An input SAE cannot read {point_in!r}. {suggest(point_in, INPUT_POINTS)}")
        self._check("output", sae_out, ("mlp-out",))
        self.point_in = "mlp-in"
        if sae_in is not None:
            self.point_in = self._check("input", sae_in, (point_in,) if point_in else INPUT_POINTS)
        self.form = _encoded(mlp, sae_out)
        finite_matrix("The MLP's weight", self.form.left + self.form.right)
        finite_matrix("The MLP's projection", mlp.out)
        self._reader = Reader(lm)

    def feature(self, index: Any) -> int:
        index = as_python(index)
        if type(index) is not int or not 0 <= index < self.form.n_outputs:
            raise InputError(f"The output SAE has features 0 to {self.form.n_outputs - 1}; got {index!r}.")
        return index

    def batches(self, texts: Iterable[str], skip: int = 0) -> Iterator[Batch]:
        count = jax.local_device_count()
        return batches(texts, self.lm.tokenizer, self.lm.config.n_ctx, BATCH_TOKENS * count, skip=skip, multiple=count)

    def read(self, batch: Batch) -> Reading:
        return Reading(*self._reader.padded(batch, self.layer, ("mlp-in", "mlp-out", self.point_in)))

    def _check(self, role: str, sae: SAE, points: tuple[str, ...]) -> str:
        """Returns the hook point that the SAE reads."""
        if not isinstance(sae, SAE):
            raise InputError(f"The {role} SAE must come from load_sae; got {type(sae).__name__}.")
        config, wanted = sae.config, f"Give an SAE of {' or '.join(points)} at layer {self.layer}."
        if config.transcoder:
            raise InputError(f"The {role} SAE is a transcoder, so it does not describe its own input. {wanted}")
        if (width := sae.weights()["encoder"].shape[1]) != self.lm.config.d_model:
            raise InputError(f"The {role} SAE has width {width}, and the model {self.lm.config.d_model}. {wanted}")
        if config.point not in (None, *points) or config.layer not in (None, self.layer):
            place = f"{config.point or 'some hook point'} at layer {'?' if config.layer is None else config.layer}"
            raise InputError(f"The {role} SAE was trained on {place}. {wanted}")
        for name in ("encoder", "decoder"):
            finite_matrix(f"The {role} SAE's {name}", sae.weights()[name])
        point = config.point or points[0]
        if config.point is None or config.layer is None:
            self.warnings.append(
                f"The {role} SAE's files do not say where it was trained. It is taken to read {point} at layer "
                f"{self.layer}; a high unexplained variance would show that it does not."
            )
            _log.warning(self.warnings[-1])
        return point


def active(sae: SAE, x: Array, batch: Batch) -> Active:
    values, features = jax.device_get(sparse_codes(sae, x))
    counted = batch.counted.reshape(-1, 1)
    if not np.isfinite(values[counted[:, 0]]).all():
        raise InputError("The model's activations hold NaN or infinity. Check its weights and its attention scale.")
    token, slot = np.nonzero((values > 0) & counted)
    order = np.argsort(features[token, slot], kind="stable")
    return Active(features[token, slot], token, values[token, slot]).only(order)


def _encoded(mlp: Interaction, sae: SAE) -> Interaction:
    config, weights = sae.config, sae.weights()
    if config.bilinear or config.normalize:
        cause = "multiplies two halves" if config.bilinear else f"applies {config.normalize} to each input"
        raise NotQuadraticError(
            f"The output SAE's encoder {cause}, so it is not affine and its features are not quadratic in the "
            "MLP's input. Use an SAE with a plain encoder."
        )
    form = mlp.compose(after=weights["encoder"])
    constant = weights["encoder_bias"] + (0 if form.constant is None else form.constant)
    if config.center:
        constant -= einsum("fi,i->f", weights["encoder"], weights["decoder_bias"])
    return Interaction(form.left, form.right, form.out, form.linear, constant)
