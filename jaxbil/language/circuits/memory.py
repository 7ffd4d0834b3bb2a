"""The memory that a layer's analysis takes, known from shapes before any work."""

import dataclasses
import math

import jax

from jaxbil.language import memory
from jaxbil.language.circuits.dictionaries import numbers_a_call
from jaxbil.language.circuits.forms import REFIT_TOKENS_PER_INPUT
from jaxbil.language.circuits.site import batch_tokens
from jaxbil.language.memory import FLOAT_BYTES, Need
from jaxbil.language.model.stream import Parts
from jaxbil.language.quadratic.fit import KEPT_TOKENS_PER_INPUT
from jaxbil.runtime import devices
from jaxbil.runtime.resources import resolve_budget

_REMEDY = "Lower the ranks"
_TALLY_BYTES = 10_000  # for each feature, with the copies that saving and merging make


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Of an analysis. `saes` holds each SAE's weights, or only their placed shapes."""

    parts: Parts
    saes: list[dict]
    features: int
    ranks: tuple[int, ...]
    context: int
    has_fit: bool
    has_views: bool = False

    @property
    def width(self) -> int:
        return self.parts.layout.embedding.tokens.shape[1]

    def weights(self) -> list[Need]:
        """What is on the devices from start to end."""
        readout = FLOAT_BYTES * self.features * self.width
        parts_of_readout = jax.local_device_count() if devices.is_split(self.saes[:1]) else 1
        form = 3 * FLOAT_BYTES * self.parts.block(0).mlp.down.weight.size
        return [
            memory.of_weights("the model", self.parts.weights),
            memory.of_weights("the SAEs", self.saes),
            Need("the features' readout and linear terms", 3 * readout // parts_of_readout, 6 * readout),
            Need("the MLP's form", 2 * form, 4 * form),
        ]

    def working_bytes(self) -> int:
        """An upper estimate of what one device's largest program adds."""
        count = jax.local_device_count()
        latents = max([self.features, *(sae["encoder"].shape[0] for sae in self.saes)])
        tokens = max(self.context, batch_tokens(latents))
        model = memory.model_working_bytes(self.parts, tokens, self.context)
        encoding = 4 * FLOAT_BYTES * tokens * latents + max(map(memory.gathered_bytes, self.saes), default=0)
        predicting = FLOAT_BYTES * (4 * numbers_a_call() + 2 * count * tokens * self.width)
        kept = KEPT_TOKENS_PER_INPUT if self.has_views else REFIT_TOKENS_PER_INPUT
        refitting = 3 * FLOAT_BYTES * kept * self.width**2 // count if self.has_fit else 0
        readings = 8 * (1 + self.has_views) * FLOAT_BYTES * tokens * self.width
        return readings + max(model, encoding, predicting, refitting)

    def needs(self) -> list[Need]:
        slopes = len(self.ranks) if self.has_fit else 0
        return [
            *self.weights(),
            eigenvectors(self.features, self.ranks[-1], self.width, slopes),
            Need("the views", host=self.has_views * 24 * FLOAT_BYTES * self.features * self.ranks[-1] * self.width),
            Need(
                "the fit's activations", host=self.has_views * 4 * FLOAT_BYTES * KEPT_TOKENS_PER_INPUT * self.width**2
            ),
            Need("the tally", host=_TALLY_BYTES * self.features),
            Need(memory.WORKING_MEMORY, self.working_bytes()),
        ]


def eigenvectors(features: int, rank: int, width: int, slopes: int = 0) -> Need:
    """With a fit, each feature also has that many `slopes`, of which the host holds a second copy for a while."""
    share = math.ceil(features / jax.local_device_count())
    vector = FLOAT_BYTES * width
    return Need("the eigenvectors", share * (rank + slopes) * vector, features * (rank + 2 * slopes) * vector)


def check_size(features: int, rank: int, width: int) -> None:
    """The eigenvectors alone, for a model that does not exist yet."""
    memory.require_fit_in_memory(_job(features, rank), [eigenvectors(features, rank, width)], None, _REMEDY)


def checked_budget(sizes: Sizes, memory_budget: float | None) -> int:
    """Refuses what cannot fit, and returns what the decomposition may use beside the weights."""
    memory.require_fit_in_memory(_job(sizes.features, sizes.ranks[-1]), sizes.needs(), memory_budget, _REMEDY)
    limit = devices.device_memory() if memory_budget is None else resolve_budget(memory_budget)
    return min(resolve_budget(memory_budget), limit - sum(need.device for need in sizes.weights()))


def _job(features: int, rank: int) -> str:
    return f"Keeping {rank} eigenvectors of {features:,} features"
