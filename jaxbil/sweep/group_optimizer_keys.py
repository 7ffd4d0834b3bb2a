"""Optimisers whose state holds random keys, such as `optax.noisy_sgd`. NumPy and the checkpoints hold no keys."""

from typing import Any

import jax
import optax


def with_raw_keys(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The same optimiser, with each key in its state as the key's plain integers."""

    def init(weights: Any) -> Any:
        return _unwrapped(optimizer.init(weights))

    def update(gradient: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        # A fresh state shows which arrays are keys, and of which generator. The compiler drops its computation.
        state = jax.tree.map(_wrapped_like, state, optimizer.init(weights))
        updates, state = optimizer.update(gradient, state, weights)
        return updates, _unwrapped(state)

    return optax.GradientTransformation(init, update)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrapped(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _wrapped_like(leaf: Any, fresh: Any) -> Any:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(fresh)) if _is_key(fresh) else leaf
