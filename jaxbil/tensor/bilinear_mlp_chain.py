"""A chain as the classifier that files can hold."""

import jax.numpy as jnp
from jax import Array

from jaxbil.tensor.bilinear_mlp import BilinearMLP
from jaxbil.tensor.chains.chain import Chain
from jaxbil.tensor.interaction import Interaction


def as_classifier(chain: Chain) -> BilinearMLP:
    """The same function, whose `chain()` has the same tree."""
    weights = {
        "embed.weight": chain.embed,
        "embed.bias": chain.embed_bias,
        "head.weight": chain.head,
        "head.bias": chain.head_bias,
    }
    for layer, form in enumerate(chain.layers):
        weights.update({f"blocks.{layer}.{name}": array for name, array in _block(form).items()})
    return BilinearMLP.from_weights({name: array for name, array in weights.items() if array is not None})


def _block(form: Interaction) -> dict[str, Array | None]:
    if form.linear is None:
        return {"weight": jnp.vstack([form.left, form.right]), "down.weight": form.out, "down.bias": form.constant}
    # The linear term takes a hidden unit for each input, which multiplies that input by a bias of 1.
    identity = jnp.eye(form.n_inputs, dtype=form.left.dtype)
    weight = jnp.vstack([form.left, identity, form.right, 0 * identity])
    return {
        "weight": weight,
        "bias": jnp.zeros(len(weight), weight.dtype).at[-form.n_inputs :].set(1),
        "down.weight": jnp.hstack([form.out, form.linear]),
        "down.bias": form.constant,
    }
