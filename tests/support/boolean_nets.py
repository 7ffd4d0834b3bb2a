"""Boolean nets with known answers."""

import numpy as np

from jaxbil import BooleanNet


def hand_built(formula, n_inputs, copies=2, **options):
    """Each clause has a code of `copies` neurons, at scales of their own."""
    signs = formula.signs(n_inputs).repeat(copies, 0)
    scales, polarity = np.random.default_rng(0).uniform(0.5, 2, len(signs)), 1 if formula.kind == "dnf" else -1
    return BooleanNet.from_weights(
        signs * scales[:, None], (1 - (signs > 0).sum(1)) * scales, polarity / scales, -polarity / 2, **options
    )
