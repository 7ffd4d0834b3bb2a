"""What a family's converter provides, and the settings that all families have."""

import abc
import dataclasses
from collections.abc import Callable

from jaxbil.errors import CheckpointError
from jaxbil.language.model.layout import Layout, Stored
from jaxbil.language.model.parts import Linear, Norm
from jaxbil.storage.options import Options

# By the names that transformers gives them.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "linear": "identity",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(abc.ABC):
    """All that decides a model's function beside its weights, however its config spells it.

    Stored results are matched to their model by these fields, so renaming or adding one makes them stale.
    """

    layers: int
    heads: int
    context: int
    width: int
    hidden: int
    vocabulary: int
    activation: str
    epsilon: float
    tied: bool

    @abc.abstractmethod
    def layout(self) -> Layout: ...


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type` of transformers.

    Attributes:
        read: takes every setting that it knows from a config, with the defaults that transformers has.
        architecture: the class in transformers that predicts the next token.
        body: what the name of every tensor but the unembedding starts with.
    """

    read: Callable[[Options], Settings]
    architecture: str
    body: str = "model."
    unembedding: str = "lm_head.weight"


def read_activation(options: Options, key: str, default: str) -> str:
    return _ACTIVATIONS[options.choice(key, _ACTIVATIONS, default)]


def require_multiple(options: Options, name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise CheckpointError(
            f"In {options.path}, {name} ({value}) must be a multiple of {divisor_name} ({divisor}). "
            "Is it the config that was saved with these weights?"
        )


def stored_linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
    """PyTorch's `nn.Linear`."""
    return Linear(Stored(f"{name}.weight", (outputs, inputs)), Stored(f"{name}.bias", (outputs,)) if bias else None)


def stored_layer_norm(name: str, width: int, epsilon: float) -> Norm:
    """PyTorch's `nn.LayerNorm`."""
    return Norm("layer", epsilon, Stored(f"{name}.weight", (width,)), Stored(f"{name}.bias", (width,)))
