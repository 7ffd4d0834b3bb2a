"""`fit_quadratic`, the way in from Python, and the fit that it returns."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jaxbil.errors import InputError, suggest
from jaxbil.language.model.fingerprints import model_fingerprints, tokenizer_fingerprints, weights_fingerprint
from jaxbil.language.model.transformer import Transformer, checked_layer, edits_inside_mlp, parts_of
from jaxbil.language.outliers import log_left_out, sparing_outliers
from jaxbil.language.passes import ForwardPass, checked_context
from jaxbil.language.quadratic import errors, fitting, plain
from jaxbil.language.quadratic.approximation import STAND_INS, Affine, Approximation, Replace
from jaxbil.language.quadratic.plain import MLP
from jaxbil.language.text.documents import TextSample, draw
from jaxbil.language.text.files import Text, documents
from jaxbil.language.text.tokens import Rows
from jaxbil.runtime import hosts
from jaxbil.tensor.arrays import as_count
from jaxbil.tensor.interaction import Interaction

KEPT_TOKENS_PER_INPUT = 64  # on half as many, refined pairs learn the noise


@dataclasses.dataclass(frozen=True)
class FitText:
    """What a fit remembers of its text.

    Attributes:
        hashes: of all its documents, so that they can be kept out of any measurement.
        kept_tokens, kept_positions: some `rows` of it, on which pairs and their linear terms are chosen.
        kept_counted: which of those count, if not all but each document's first.
    """

    tokens: int
    hashes: np.ndarray
    kept_tokens: np.ndarray
    kept_positions: np.ndarray
    kept_counted: np.ndarray | None = None

    STORED_AS: ClassVar = {"hashes": "lots", "kept_tokens": "rows_tokens", "kept_positions": "rows_positions"}

    @classmethod
    def of(cls, sample: TextSample, width: int) -> "FitText":
        kept = sample.split(KEPT_TOKENS_PER_INPUT * width)[0].rows()
        counted = kept.counted if sample.census.assistant_only else None
        return cls(sample.tokens, sample.hashes, kept.tokens, kept.positions, counted)

    @property
    def rows(self) -> Rows:
        return Rows.numbered(self.kept_tokens, self.kept_positions, self.kept_counted)

    @property
    def context(self) -> int:
        return self.kept_tokens.shape[1]


class QuadraticFit:
    """An MLP as a quadratic form, from `fit_quadratic` or `load_quadratic`.

    Attributes:
        form: an `Interaction` from the MLP's input to its output, before any norm that follows it.
        linear: the baseline, the best linear map on the same tokens. Call it, or read its `weight` and `constant`.
        layer: the MLP's layer, or None for plain weights.
        tokens: how many it read, with the outlying ones.
    """

    def __init__(
        self,
        model: Transformer | MLP | None,
        layer: int | None,
        approximation: Approximation,
        text: FitText | int,
        fingerprints: Mapping[str, Any] | None = None,
    ) -> None:
        """A stored fit that comes without its `model` has that model's `fingerprints`."""
        self.form: Interaction = approximation.form
        self.linear: Affine = approximation.linear
        self.layer = layer
        self.tokens = int(text.tokens if isinstance(text, FitText) else text)
        self._model = model
        self._fingerprints = fingerprints
        self._approximation = approximation
        self._text = text if isinstance(text, FitText) else None

    def __repr__(self) -> str:
        return f"QuadraticFit(layer={self.layer}, tokens={self.tokens}, form={self.form})"

    def error(
        self, text: Any, *, tokens: int = errors.UNEXPLAINED_TOKENS, kl_tokens: int = errors.DIVERGENCE_TOKENS
    ) -> dict[str, float]:
        """How far the fit is from the real MLP on those documents of `text` that it has not seen.

        "unexplained" is the share of the output's variance that the fit misses, on a sample of that many `tokens`.
        "kl" is the divergence of the model's predictions with the fit in the MLP's place, on `kl_tokens`.
        Each also has a "_linear" and a "_mean" baseline. A fit of plain weights takes activations, and has no KL.
        "tokens" is how many were measured, without the outlying ones.
        """
        if isinstance(self._model, MLP):
            no_model = {f"kl{ending}": math.nan for ending in STAND_INS.values()}
            return {**plain.unexplained_on(self._model, self._approximation, text), **no_model}
        lm, layer, fit_text = self._in_model("An error")
        require_usable(self)
        sample = draw(documents(text), lm.tokenizer, fit_text.context, as_count("tokens", tokens), fit_text.hashes)
        if sample.census.seen:
            sample.census.require(1, "The text", "Give other text than the fit's own.")
        found = errors.of_one_layer(
            ForwardPass(lm), layer, self._approximation, sample, as_count("kl_tokens", kl_tokens)
        )
        log_left_out(sample.tokens - int(found["tokens"]), sample.tokens)
        return found

    def replaced(self, by: str = "quadratic") -> Transformer:
        """A copy of the model with the "quadratic" fit, the "linear" one or the "mean" in place of the MLP.

        The real MLP still serves each text's first token, and the outlying ones.
        """
        lm, layer, _ = self._in_model("Replacing an MLP")
        if not isinstance(by, str) or by not in STAND_INS:
            raise InputError(f"An MLP cannot be replaced by {by!r}. {suggest(by, STAND_INS)}")
        change = Replace(self._approximation.stand_in(by))
        edit = sparing_outliers("mlp-raw", change, self._approximation.limits, parts_of(lm).block(layer).after_mlp)
        return lm.with_edit(edit.point, layer, edit.change, first_token=edit.first_token)

    def _in_model(self, job: str) -> tuple[Transformer, int, FitText]:
        if not isinstance(self._model, Transformer) or self.layer is None or self._text is None:
            raise InputError(
                f"{job} needs the fit's language model. Use fit_quadratic(lm, layer, text), or "
                "load_quadratic(path, layer, lm)."
            )
        return self._model, self.layer, self._text


def text_of(fit: QuadraticFit) -> FitText:
    """Of a language model's fit."""
    assert fit._text is not None
    return fit._text


def require_usable(fit: QuadraticFit) -> None:
    if fit._approximation.outliers is None:
        raise InputError(
            "That fit is from an earlier jaxbil, which fitted outlying tokens too and told documents apart by their "
            "text. It cannot be measured honestly. Fit the layer again, with `jaxbil quadratic` or fit_quadratic."
        )


def require_fit_of(lm: Transformer, fit: QuadraticFit) -> None:
    """Refuse a model that differs from the fitted one in a weight, in its tokenizer, or by an edit of that MLP."""
    assert fit.layer is not None
    fitted = fit._model if isinstance(fit._model, Transformer) else None
    if fitted is None or not _shares_weights(lm, fitted):
        expected = fit._fingerprints if fitted is None else model_fingerprints(fitted)
        assert expected is not None
        if weights_fingerprint(lm) != expected["weights_fingerprint"]:
            raise InputError("That fit is of another model, or of other weights. Fit this one anew.")
        if any(expected.get(key, value) != value for key, value in tokenizer_fingerprints(lm.tokenizer).items()):
            raise InputError("That fit was made with another tokenizer. Fit this model anew.")
    its_edits = [] if fitted is None else edits_inside_mlp(fitted, fit.layer)
    if list(map(id, edits_inside_mlp(lm, fit.layer))) != list(map(id, its_edits)):
        raise InputError(
            f"That fit is of another model: layer {fit.layer}'s MLP had other edits then. Fit this one anew."
        )


def _shares_weights(lm: Transformer, other: Transformer) -> bool:
    """As an edited copy does, which then need not be hashed."""
    ids = [{name: id(array) for name, array in one.weights().items()} for one in (lm, other)]
    return lm.config == other.config and lm._tokenizer is other._tokenizer and ids[0] == ids[1]


def fit_quadratic(
    lm: Transformer | MLP,
    layer: int | None = None,
    text: Text | None = None,
    *,
    activations: Any = None,
    tokens: int | None = None,
    context: int | None = None,
    progress: bool = True,
) -> QuadraticFit:
    """Fit a quadratic form to that layer's MLP on `text`, or to a plain `MLP` on `activations`.

    A bilinear MLP's fit is its own form. `jaxbil quadratic` fits many layers at once, resumes, and saves them.

    Args:
        text: a file, a folder, or a list of strings, chats or rows of token ids.
        activations: the MLP's inputs: an array of [..., width], which may be memory-mapped, or an iterable of such
            arrays in random order. Leave out padding. Outlying rows are left out by their size.
        tokens: about how many to use, from documents all over the text. By default, 32 for each input and hidden unit.
        context: how many tokens of each document to read. By default 512, or a bilinear model's own context.
    """
    if isinstance(lm, MLP):
        if activations is None or any(other is not None for other in (layer, text, tokens, context)):
            raise InputError("Fit plain weights on activations alone: fit_quadratic(mlp, activations=x).")
        return QuadraticFit(lm, None, *plain.fit_activations(lm, activations))
    if not isinstance(lm, Transformer):
        raise InputError(f"Expected a transformer from load_transformer, or a jaxbil.MLP; got {type(lm).__name__}.")
    if text is None or activations is not None:
        raise InputError("Fit a language model on text: fit_quadratic(lm, layer, text).")
    layer = checked_layer(lm, layer)
    wanted = fitting.usual_tokens(parts_of(lm).block(layer).mlp) if tokens is None else as_count("tokens", tokens)
    sample = draw(documents(text), lm.tokenizer, checked_context(lm, context), wanted)
    fitting.check_fit(lm, [layer], sample, "Give more text." if sample.tokens < wanted else "Raise tokens.")
    with hosts.alone():  # the caller may be one host of several
        approximation = fitting.fit_layers(lm, [layer], sample, progress=progress)[layer]
    assert approximation.outliers is not None
    log_left_out(int(approximation.outliers.counts.sum()), sample.tokens)
    return QuadraticFit(lm, layer, approximation, FitText.of(sample, lm.config.d_model))
