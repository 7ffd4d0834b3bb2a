"""Load jaxbil's exports strictly into PyTorch modules, and print the largest difference between the outputs.

It needs jaxbil and the libraries that scripts/make_loader_fixtures.py names. The SAEs are the test fixtures.
The transformer is the one given, as it is and after an edit.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import sae_lens
import sparsify
import torch
from make_loader_fixtures import FIXTURES, dictionary_class
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import jaxbil
from jaxbil.checkpoints import export_model
from jaxbil.language.model.transformer import with_added_units

DICTIONARY_MODULES = {
    "AutoEncoderTopK": "trainers.top_k",
    "BatchTopKSAE": "trainers.batch_top_k",
    "MatryoshkaBatchTopKSAE": "trainers.matryoshka_batch_top_k",
}


def normed(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-8)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.o = nn.Linear(width, width, bias=False)
        self.rotary = nn.Module()
        self.rotary.register_buffer("inv_freq", torch.zeros(width // heads // 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(self.rotated(query), self.rotated(key), value, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))

    def rotated(self, vectors: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(vectors.shape[2])[:, None] * self.rotary.inv_freq
        turned = torch.complex(*vectors.chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1)


class Transformer(nn.Module):
    """An ungated bilinear transformer with the module names of Pearce et al."""

    def __init__(self, config: dict[str, Any], vocabulary: int) -> None:
        super().__init__()
        width = config["d_model"]
        self.scale = (2 * config["n_layer"]) ** -0.5 if config["scale_attn"] else 1
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(vocabulary, width), "h": nn.ModuleList()})
        for _ in range(config["n_layer"]):
            mlp = nn.ModuleDict()
            mlp["w"] = nn.Linear(width, 2 * config["d_hidden"], config["bias"])
            mlp["p"] = nn.Linear(config["d_hidden"], width, config["bias"])
            self.transformer.h.append(nn.ModuleDict({"attn": Attention(width, config["n_head"]), "mlp": mlp}))
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.transformer.wte(tokens)
        for block in self.transformer.h:
            x = x + self.scale * block.attn(normed(x))
            left, right = block.mlp.w(normed(x)).chunk(2, dim=-1)
            x = x + block.mlp.p(left * right)
        return self.lm_head(normed(x))


def transformer_error(lm: Any, folder: Path) -> float:
    file = export_model(lm, folder)
    module = Transformer(json.loads((folder / "config.json").read_text()), lm.config.n_vocab)
    module.load_state_dict(load_file(file), strict=True)
    text = "Once upon a time there was a little dog. It was not very happy, because it had lost its ball."
    tokens = lm.tokenizer([text], return_tensors="np")["input_ids"]
    return np.abs(module(torch.as_tensor(tokens)).numpy() - lm(tokens)).max()


def reconstruction(file: Path, x: torch.Tensor) -> torch.Tensor:
    """By the library that the file is named for."""
    state = load_file(file)
    if file.name == "sae_weights.safetensors":
        module = sae_lens.SAE.load_from_disk(file.parent)
    elif file.name == "sae.safetensors":
        module = sparsify.SparseCoder.load_from_disk(file.parent)
    else:
        trainer = json.loads((file.parent / "config.json").read_text())["trainer"]
        name = trainer["dict_class"]
        arguments = [state[key].tolist() for key in ("k", "group_sizes") if key in state]
        module_class = dictionary_class(DICTIONARY_MODULES.get(name, "dictionary"), name)
        module = module_class(trainer["activation_dim"], trainer["dict_size"], *arguments)
    module.load_state_dict(state, strict=True)
    output = module(x)
    return getattr(output, "sae_out", output)


def sae_error(sae: Any, x: np.ndarray, folder: Path) -> float:
    return np.abs(reconstruction(export_model(sae, folder), torch.tensor(x)).numpy() - sae(x)).max()


def main(model: str, scratch: Path) -> None:
    lm = jaxbil.load_transformer(model)
    width = lm.config.d_model
    left, right, out = np.random.default_rng(0).standard_normal((3, 2, width)) / width**0.5
    edited = with_added_units(lm, 0, jaxbil.Interaction(left, right, out.T))
    for name, each in {"transformer": lm, "edited transformer": edited}.items():
        print(f"{transformer_error(each, scratch / name):.1e}  {name}")
    for folder in sorted((FIXTURES / "saes").iterdir()):
        sae = jaxbil.load_sae(folder, input_scale=0.7 if "expected_average" in folder.name else None)
        x = np.load(folder / "expected.npz")["x"]
        print(f"{sae_error(sae, x, scratch / folder.name):.1e}  {folder.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a bilinear transformer with no gate, and its tokenizer")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(parser.parse_args().model, Path(scratch))
