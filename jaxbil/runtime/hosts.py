"""The hosts that share an analysis. Each works on its own devices, and `devices` carries the results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jaxbil.errors import JaxbilError
from jaxbil.runtime import devices

T = TypeVar("T")


class Hosts:
    """All must make the same calls in the same order. For one host, or under `devices.alone`, nothing is sent.

    Attributes:
        place: this host's. The lead's is 0, and the others follow in the order of `devices.to_lead`.
    """

    def __init__(self) -> None:
        self.count = devices.host_count()
        self.is_lead = devices.is_lead()
        lead = devices.from_lead(jax.process_index)
        self.place = 0 if self.is_lead else jax.process_index() + (jax.process_index() < lead)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This host's run of the items. The runs follow the hosts' places, and the last ones may be empty."""
        size = -(-len(items) // self.count)
        return items[self.place * size : (self.place + 1) * size]

    def each(self, work: Callable[[], T]) -> T:
        """This host's result, once all have done their own `work`. Any host's error is raised on all."""
        if self.count == 1:
            return work()
        result: Any = None
        failure = None
        try:
            with devices.alone():
                result = work()
        except JaxbilError as error:
            failure = error
        if failures := [one for one in devices.from_each(failure) if one is not None]:
            raise failures[0]
        return result
