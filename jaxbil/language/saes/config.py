"""The settings of the SAEs that a run trains."""

from pydantic import PositiveFloat, PositiveInt

from jaxbil.study.config import Settings


class SAESettings(Settings):
    """Each SAE has `sae_expansion` latents for each dimension of the model, and `sae_k` are active on a token."""

    sae_expansion: PositiveInt = 4
    sae_k: PositiveInt = 32
    sae_tokens: PositiveInt = 250_000
    sae_epochs: PositiveInt = 4
    sae_batch_size: PositiveInt = 512
    sae_learning_rate: PositiveFloat = 2e-3


TRAINED_POINTS = ("mlp-in", "mlp-out")
