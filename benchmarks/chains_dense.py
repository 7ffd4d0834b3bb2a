"""The baseline of chains.py: bond spectra from each layer's dense core, [outputs, inputs, inputs], in PyTorch.

It orthogonalises through Gram matrices, which is quicker than a QR of each core, and every step is one matmul.
"""

import numpy as np
import torch
from measure import torch_device

from jaxbil import Chain, Interaction


def dense_spectra(chain: Chain, dtype: torch.dtype) -> list[np.ndarray]:
    """For a chain with an `embed_bias`, and `linear` and `constant` in every layer. The constant coordinate is last."""
    embed = torch.block_diag(_tensor(chain.embed, dtype), _tensor([[1]], dtype))
    embed[:-1, -1] = _tensor(chain.embed_bias, dtype)
    grams = [embed @ embed.T]
    cores = []
    for form in chain.layers:
        core = _core(form, dtype)
        half = core @ grams[-1]
        cores.append((core, half))
        grams.append(half.flatten(1) @ half.mT.flatten(1).T)

    head = torch.nn.functional.pad(_tensor(chain.head, dtype), (0, 1))
    environments = [head.T @ head]
    for core, half in reversed(cores):
        weighted = (environments[0] @ core.flatten(1)).view_as(core)
        environments.insert(0, half.mT.flatten(0, 1).T @ weighted.flatten(0, 1))

    spectra = []
    for gram, environment in zip(grams, environments, strict=True):
        values, vectors = torch.linalg.eigh(gram)
        root = vectors * values.clamp(min=0).sqrt()
        spectra.append(torch.linalg.eigvalsh(root.T @ environment @ root).flip(0).cpu().numpy())
    return spectra


def _core(form: Interaction, dtype: torch.dtype) -> torch.Tensor:
    left, right, out = (_tensor(factor, dtype) for factor in (form.left, form.right, form.out))
    core = left.new_zeros(form.n_outputs + 1, form.n_inputs + 1, form.n_inputs + 1)
    products = (left[:, :, None] * right[:, None]).flatten(1)
    core[:-1, :-1, :-1] = (out @ products).unflatten(1, (form.n_inputs, form.n_inputs))
    core[:-1, :-1, -1] = _tensor(form.linear, dtype)
    core[:-1, -1, -1] = _tensor(form.constant, dtype)
    core[-1, -1, -1] = 1
    return (core + core.mT).div_(2)


def _tensor(array: object, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(np.asarray(array), dtype=dtype, device=torch_device())
