"""How many threads the host's matrix products get."""

import contextlib
import functools

from threadpoolctl import ThreadpoolController

from jaxbil.tensor.chains.chain import Chain

_WIDEST_ON_ONE_THREAD = 512

_controller = functools.cache(ThreadpoolController)  # making one scans every loaded library


def threads_for(*chains: Chain) -> contextlib.AbstractContextManager:
    """One for narrow chains. There the threads mostly wait for one another, and on a busy machine for very long."""
    widest = max(max(layer.n_hidden, layer.n_inputs) for chain in chains for layer in chain.layers)
    return _controller().limit(limits=1 if widest <= _WIDEST_ON_ONE_THREAD else None, user_api="blas")
