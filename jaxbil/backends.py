"""All that differs between CPUs, GPUs and TPUs. No other module asks which of them it runs on."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """How to size the work for one kind of device.

    Attributes:
        name: JAX's name for the platform.
        is_host: whether the devices are the host's own cores and memory. Work is then cut small, to stay in cache,
            and run on several threads.
        batch_tokens: tokens in a language model's batch, for each device.
        gathered_numbers: how many numbers one call may gather when it scores active features.
    """

    name: str
    is_host: bool
    batch_tokens: int
    gathered_numbers: int


CPU = Backend(name="cpu", is_host=True, batch_tokens=1024, gathered_numbers=2**20)
GPU = Backend(name="gpu", is_host=False, batch_tokens=8192, gathered_numbers=2**27)
TPU = dataclasses.replace(GPU, name="tpu")


def current() -> Backend:
    """That of JAX's default devices. A platform that is not listed here is treated as a GPU."""
    return {"cpu": CPU, "tpu": TPU}.get(jax.default_backend(), GPU)
