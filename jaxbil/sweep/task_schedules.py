"""Learning rates over the steps of a run."""

import jax.numpy as jnp
import optax


def trapezoid(peak: float, steps: int) -> optax.Schedule:
    """Up over the first twentieth of the steps, and down to zero over the last third."""
    return lambda step: peak * jnp.minimum(1, jnp.minimum(20 * (step + 1) / steps, 3 * (1 - step / steps)))
