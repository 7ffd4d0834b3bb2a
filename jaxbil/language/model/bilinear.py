"""The bilinear transformer of Pearce et al.: rotary attention, norms without gains, and bilinear MLPs."""

import dataclasses
import functools

import numpy as np

from jaxbil.language.model.attention import Attention
from jaxbil.language.model.block import Block
from jaxbil.language.model.layout import Layout, Stored
from jaxbil.language.model.parts import NO_NORM, Embedding, Feedforward, Head, Linear, Norm


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """`scale_attn` divides the attention's output by sqrt(2 n_layer). `bias` is for the MLPs."""

    n_layer: int
    n_head: int
    n_ctx: int
    d_model: int
    d_hidden: int
    n_vocab: int
    bilinear: bool = True
    gate: str | None = None
    bias: bool = False
    normalization: bool = True
    scale_attn: bool = True

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.d_model
        rows = self.d_hidden * (2 if self.bilinear else 1)
        return {
            "attn.qkv.weight": (3 * width, width),
            "attn.o.weight": (width, width),
            "attn.rotary.inv_freq": (width // self.n_head // 2,),
            "mlp.w.weight": (rows, width),
            "mlp.p.weight": (width, self.d_hidden),
            **({"mlp.w.bias": (rows,), "mlp.p.bias": (width,)} if self.bias else {}),
        }

    @property
    def layout(self) -> Layout:
        return _layout(self)

    def _block(self, layer: int, norm: Norm) -> Block:
        stored = {name: Stored(f"transformer.h.{layer}.{name}", shape) for name, shape in self.layer_shapes().items()}

        def linear(name: str) -> Linear:
            return Linear(stored[f"{name}.weight"], stored.get(f"{name}.bias"))

        head_width = self.d_model // self.n_head
        attention = Attention(
            (linear("attn.qkv"),),
            linear("attn.o"),
            heads=self.n_head,
            key_heads=self.n_head,
            head_width=head_width,
            score_scale=head_width**-0.5,
            frequencies=stored["attn.rotary.inv_freq"],
        )
        mlp = Feedforward((linear("mlp.w"),), linear("mlp.p"), self.gate or "identity", gated=self.bilinear)
        return Block(norm, attention, norm, mlp, attention_scale=(2 * self.n_layer) ** -0.5 if self.scale_attn else 1.0)


@functools.lru_cache(maxsize=32)
def _layout(config: TransformerConfig) -> Layout:
    """Cached outside the config, so that `vars(config)` holds the settings alone."""
    table = (config.n_vocab, config.d_model)
    norm = Norm("rms", 1e-8) if config.normalization else NO_NORM
    return Layout(
        Embedding(Stored("transformer.wte.weight", table)),
        tuple(config._block(layer, norm) for layer in range(config.n_layer)),
        Head(norm, Linear(Stored("lm_head.weight", table))),
    )


def rotary_frequencies(pairs: int) -> np.ndarray:
    return (10_000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)
