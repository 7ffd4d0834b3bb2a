"""Llama, and SmolLM2, which shares its architecture."""

import json

import numpy as np

from jaxbil.convert.options import Options
from jaxbil.lm.attention import Attention
from jaxbil.lm.block import Block
from jaxbil.lm.layout import Fixed, Layout, ModelConfig, Stored
from jaxbil.lm.parts import Embedding, Feedforward, Head, Linear, Norm


def config(options: Options) -> ModelConfig:
    width = options.count("hidden_size")
    hidden = options.count("intermediate_size")
    heads = options.count("num_attention_heads")
    key_heads = options.get("num_key_value_heads", int, heads)
    head_width = width // heads
    layers = options.count("num_hidden_layers")
    vocabulary = options.count("vocab_size")
    frequencies = options.get("rope_theta", int | float) ** -(np.arange(0, head_width, 2) / head_width)

    def norm(name: str) -> Norm:
        return Norm("rms", options.get("rms_norm_eps", float), Stored(f"{name}.weight", (width,)))

    def block(prefix: str) -> Block:
        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return Linear(Stored(f"{prefix}.{name}.weight", (outputs, inputs)))

        sizes = {"q": heads, "k": key_heads, "v": key_heads}
        attention = Attention(
            tuple(linear(f"self_attn.{name}_proj", count * head_width, width) for name, count in sizes.items()),
            linear("self_attn.o_proj", width, heads * head_width),
            heads=heads,
            key_heads=key_heads,
            head_width=head_width,
            score_scale=head_width**-0.5,
            frequencies=Fixed(tuple(frequencies)),
        )
        inputs = (linear("mlp.gate_proj", hidden, width), linear("mlp.up_proj", hidden, width))
        mlp = Feedforward(inputs, linear("mlp.down_proj", width, hidden), "silu", gated=True)
        return Block(norm(f"{prefix}.input_layernorm"), attention, norm(f"{prefix}.post_attention_layernorm"), mlp)

    table = Stored("model.embed_tokens.weight", (vocabulary, width))
    blocks = tuple(block(f"model.layers.{layer}") for layer in range(layers))
    return ModelConfig(
        family="llama",
        n_layer=layers,
        n_head=heads,
        n_ctx=options.count("max_position_embeddings"),
        d_model=width,
        d_hidden=hidden,
        n_vocab=vocabulary,
        settings="{}",
        original=json.dumps(options.values),
        layout=Layout(Embedding(table), blocks, Head(norm("model.norm"), Linear(table))),
    )
