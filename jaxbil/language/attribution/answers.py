"""An answer: the number that is read from the logits of a prompt's next token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbil.errors import InputError
from jaxbil.language.model.parts import Head, soft_capped
from jaxbil.language.model.transformer import Transformer, parts_of
from jaxbil.language.words import Logit

Answer = Logit | Callable[[Any], Any]  # the function is of logits [vocabulary]


def as_answer(lm: Transformer, answer: Any) -> Answer:
    if isinstance(answer, str):
        return Logit.of(lm, answer)
    if not callable(answer):
        raise InputError(f'An answer is a token, a difference such as " happy - sad", or a function; got {answer!r}.')
    return answer


def label_of(lm: Transformer, answer: Answer) -> str:
    if isinstance(answer, Logit):
        return answer.label(lm)
    name = getattr(getattr(answer, "func", answer), "__name__", "")
    return f"{name}(logits)" if name.isidentifier() else "a function of the logits"


class Readout:
    """The answers of a batch of templates, from the final norm's output [..., templates, width].

    A token's logit needs only its own row of the unembedding. Any other answer is given all the logits.
    """

    def __init__(self, lm: Transformer, answers: Sequence[Answer]) -> None:
        self._head = parts_of(lm).head
        self._answers = answers
        is_plain = self._head.soft_cap is None and self._head.unembedding.bias is None
        self.is_linear = is_plain and all(isinstance(answer, Logit) for answer in answers)
        row = functools.cache(lambda answer: answer.row(lm))
        self._rows = np.array([row(answer) for answer in answers] if self.is_linear else [], np.float64)

    def values(self, normed: Any) -> np.ndarray:
        """[..., templates], in float64."""
        if self.is_linear:
            return _finite((np.asarray(normed) * self._rows).sum(-1))
        return _finite(self._of_each(normed, _checked).astype(np.float64))

    def gradients(self, normed: Any) -> np.ndarray:
        """Of each value by its own input."""
        if self.is_linear:
            return np.broadcast_to(self._rows.astype(normed.dtype), normed.shape)
        by_logit = _finite(self._of_each(normed, lambda answer: jax.grad(_checked(answer))))
        return np.asarray(_through_logits(self._head, normed, by_logit))

    def _of_each(self, normed: Array, transformed: Callable[[Answer], Any]) -> np.ndarray:
        """Users' functions are not compiled, since each template may have its own."""
        logits = np.asarray(logits_of(self._head, normed))
        rows = logits.reshape(-1, *logits.shape[-2:])
        found = [jax.vmap(transformed(answer))(rows[:, index]) for index, answer in enumerate(self._answers)]
        return np.stack(found, 1).reshape(*logits.shape[:-1], *found[0].shape[1:])


@jax.jit
def logits_of(head: Head, normed: Array) -> Array:
    return soft_capped(head.unembedding(normed), head.soft_cap)


@jax.jit
def _through_logits(head: Head, normed: Array, by_logit: Array) -> Array:
    return jax.vjp(functools.partial(logits_of, head), normed)[1](by_logit)[0]


def _checked(answer: Answer) -> Callable[[Array], Array]:
    def call(logits: Array) -> Array:
        try:
            value = jnp.asarray(answer(logits))
        except (TypeError, IndexError, AttributeError) as error:  # JAX's errors of tracing are among them
            raise InputError(
                f"The answer's function failed on the next token's logits, of shape {list(logits.shape)}. It must take "
                f"only those, and compute with jax.numpy, since it is differentiated. {error}"
            ) from error
        if value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
            raise InputError(
                f"The answer's function must return one float; got {value.dtype} of shape {list(value.shape)}."
            )
        return value.reshape(())

    return call


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            "The answer or its gradient is NaN or infinite. For a log-probability, use jax.nn.log_softmax."
        )
    return values
