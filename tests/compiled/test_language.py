"""The programs of the quadratic fit and of the pass over text, from the shapes of real models and no weights.

A figure is all that stays on the fullest chip, plus one program's results and temporaries. See harness.py for the
compiler that gives those.
"""

import dataclasses
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from compiled import harness
from compiled.harness import V5E_BYTES, shapes
from jax.sharding import Mesh, NamedSharding

from jaxbil import InputError, Interaction
from jaxbil.language.circuits import dictionaries, faithfulness, prediction
from jaxbil.language.circuits import memory as limits
from jaxbil.language.circuits.forms import REFIT_TOKENS_PER_INPUT
from jaxbil.language.circuits.site import batch_tokens
from jaxbil.language.model import stream
from jaxbil.language.model.attention import Positions, rotation
from jaxbil.language.model.block import run_block
from jaxbil.language.model.families import catalog
from jaxbil.language.model.families.bilinear import Bilinear
from jaxbil.language.model.layout import filled
from jaxbil.language.passes import LOGIT_BATCH_TOKENS
from jaxbil.language.quadratic import fitting, regression
from jaxbil.language.saes import sae as saes
from jaxbil.runtime import backends, devices
from jaxbil.runtime.devices import SPLIT, WHOLE
from jaxbil.storage.options import Options

CONTEXT = 512


def llama(layers, width, hidden, heads, key_heads, vocabulary, tied):
    values = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }
    return catalog.read_config(Options(Path("config.json"), values))


SMOLLM2 = llama(30, 576, 1536, 9, 3, 49_152, tied=True)
LLAMA_8B = llama(32, 4096, 14_336, 32, 8, 128_256, tied=False)
_QWEN3_5_SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "linear_num_value_heads": 16}
QWEN3_5 = catalog.read_config(Options(Path("config.json"), {"model_type": "qwen3_5_text", **_QWEN3_5_SIZES}))
FW_MEDIUM = Bilinear(layers=16, heads=16, context=CONTEXT, width=1024, hidden=4096, vocabulary=32_000).config()


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def on_a_chip(tree):
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Call:
    def __init__(self, function, *arguments, **static):
        self.function = function
        self.arguments = arguments
        self.static = static


class Slice:
    """Some chips, with a model on them that is split as `load_transformer` splits it."""

    def __init__(self, target, monkeypatch, chips, config, dtype):
        monkeypatch.setattr(jax, "local_device_count", lambda: chips)
        monkeypatch.setattr(devices, "device_memory", lambda: V5E_BYTES)
        self.target = target
        self.chips = chips
        self.mesh = Mesh(target.devices(chips), (devices.AXIS,))
        self.config = config
        weights = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in config.layout.shapes().items()}
        self.parts = stream.Parts(config.layout, self.split(weights), [()] * config.n_layer)

    def whole(self, tree):
        return shapes(tree, NamedSharding(self.mesh, WHOLE))

    def by_row(self, tree):
        return shapes(tree, NamedSharding(self.mesh, SPLIT))

    def split(self, tree):
        def place(leaf):
            return shapes(leaf, NamedSharding(self.mesh, devices.spec_of(leaf.shape, self.chips)))

        return jax.tree.map(place, tree)

    def rows(self, tokens, *more, make=floats):
        """A batch of that many `tokens` for each chip."""
        return self.by_row(make(self.chips * tokens // CONTEXT, CONTEXT, *more))

    def layer(self, tokens, points):
        block = self.parts.block(0)
        positions = self.rows(tokens, make=integers)
        places = Positions(positions, self.by_row(jax.eval_shape(rotation, block.attention.rotary, positions)))
        return Call(run_block, block, self.rows(tokens, self.config.d_model), places, (), None, points=points)

    def embedding(self, tokens):
        rows = self.rows(tokens, make=integers)
        return Call(stream._embedded, filled(self.config.layout.embedding, self.parts.weights), rows, rows)

    def logits(self):
        return Call(stream._logits, self.parts.head, self.rows(LOGIT_BATCH_TOKENS, self.config.d_model))

    def form(self):
        width, hidden = self.config.d_model, self.config.d_hidden
        factors = (floats(hidden, width), floats(hidden, width), floats(width, hidden), floats(width, width))
        return self.whole(jax.eval_shape(Interaction, *factors, floats(width)))

    def check(self, job, calls, resident, needs):
        """`needs` are what jaxbil counts before it starts. They must cover what the compiler finds."""
        traces = {name: call.function.trace(*call.arguments, **call.static) for name, call in calls.items()}
        for name, traced in traces.items():
            lowered = traced.lower(lowering_platforms=(self.target.platform,))
            harness.check_no_host_calls(lowered)
            if name != "embedding":  # which has no products
                harness.check_precision(lowered, "float32")
        if self.target.platform != "tpu":
            return

        kept = {id(leaf): leaf for leaf in jax.tree.leaves(resident)}
        figures = {"resident": on_a_chip(kept)}
        for name, traced in traces.items():
            memory = traced.lower().compile().memory_analysis()
            arguments = {id(leaf): leaf for leaf in jax.tree.leaves(calls[name].arguments) if hasattr(leaf, "sharding")}
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            figures[name] = on_a_chip({**kept, **arguments}) + results + memory.temp_size_in_bytes
        figures["jaxbil's estimate"] = estimate = sum(need.device for need in needs)
        for name, size in figures.items():
            harness.record(f"{job}: {name}", self.chips, size, V5E_BYTES)
        assert max(figures.values()) <= estimate <= V5E_BYTES, figures


def check_fit(chips, job, layers):
    width, hidden = chips.config.d_model, chips.config.d_hidden
    tokens = backends.current().batch_tokens
    mlp = chips.parts.block(0).mlp
    sizes = {field.name: hidden for field in dataclasses.fields(regression.Units)}
    sizes.update(input_mean=width, output_mean=width)
    its_units = regression.Units(**{name: floats(size) for name, size in sizes.items()})
    empty = jax.eval_shape(lambda some: regression.empty_sums(mlp, some), its_units)
    sums = [chips.whole(empty) for _ in range(layers)]
    counted = chips.whole(jax.ShapeDtypeStruct(chips.rows(tokens).shape, bool))
    values = [chips.rows(tokens, size) for size in (width, width, hidden, hidden)]
    calls = {
        "embedding": chips.embedding(tokens),
        "a layer": chips.layer(tokens, ("resid-post", "mlp-in", "mlp-raw", "mlp-gate", "mlp-up")),
        "the units": Call(regression._moments, mlp, chips.whole(floats(regression.TOKENS, width))),
        "the sums": Call(regression._add, sums[0].bands, sums[0].units, counted, *values),
        "logits": chips.logits(),
    }
    resident = (chips.parts.weights, sums, [chips.form() for _ in range(layers)])
    chips.check(job, calls, resident, fitting.fit_needs(chips.parts, layers, CONTEXT))


def sae_on(chips, features):
    width = chips.config.d_model
    matrices = {name: floats(features, width) for name in ("encoder", "decoder")}
    weights = {**matrices, "encoder_bias": floats(features), "decoder_bias": floats(width)}
    return chips.split(jax.eval_shape(lambda some: saes.SAE(saes.SAEConfig(activation="topk", k=32), some), weights))


def check_pass(chips, job, features, ranks, has_fit):
    """With an output SAE and an input SAE of that many features."""
    width = chips.config.d_model
    tokens = batch_tokens(features)
    sae_out, sae_in = (sae_on(chips, features) for _ in range(2))
    affine = (floats(features, len(ranks), width), floats(features, len(ranks))) if has_fit else (None, None)
    terms = chips.by_row((floats(features, ranks[-1]), floats(features, ranks[-1], width), *affine))
    readout, linear = (chips.split(floats(features, width)) for _ in range(2))
    forms = [chips.form() for _ in range(1 + has_fit)]

    x = chips.by_row(floats(chips.chips * tokens, width))
    tiles = chips.chips * prediction.tiles_a_call(ranks[-1], width)
    pairs = chips.by_row((integers(tiles), integers(tiles, prediction._TILE)))
    calls = {
        "embedding": chips.embedding(tokens),
        "a layer": chips.layer(tokens, ("resid-post", "mlp-in", "mlp-out")),
        "encoding": Call(saes._top_codes, sae_out, x),
        "rebuilding": Call(faithfulness._rebuilt, sae_out, x),
        "predicting": Call(prediction._partial_sums, terms, chips.whole(x), *pairs, ranks=ranks, mesh=chips.mesh),
        "logits": chips.logits(),
    }
    if has_fit:
        places = chips.whole(integers(dictionaries.numbers_a_call() // width))
        count = REFIT_TOKENS_PER_INPUT * width
        spectrum = chips.whole((floats(1, ranks[-1]), floats(1, ranks[-1], width)))
        inputs = chips.split((floats(count, width), floats(width, count)))
        calls["the fit's output"] = Call(prediction._apply, forms[0], x)
        calls["the baselines"] = Call(dictionaries._dots, readout, chips.whole(x), places, places)
        calls["linear terms"] = Call(prediction._regress, *spectrum, *inputs, ranks=ranks)
    sizes = limits.Sizes(chips.parts, [sae_out.weights(), sae_in.weights()], features, ranks, CONTEXT, has_fit)
    chips.check(job, calls, (chips.parts.weights, sae_out, sae_in, terms, readout, linear, forms), sizes.needs())
    return sizes


def test_the_fit_of_all_of_smollm2s_layers_on_one_chip(target, monkeypatch):
    check_fit(Slice(target, monkeypatch, 1, SMOLLM2, jnp.bfloat16), "SmolLM2-135M, fit of 30 layers", 30)


def test_the_fit_of_a_model_with_delta_nets_on_one_chip(target, monkeypatch):
    check_fit(Slice(target, monkeypatch, 1, QWEN3_5, jnp.bfloat16), "A Qwen3.5 of width 1,024, fit of 2 layers", 2)


def test_the_pass_over_text_of_fw_medium_on_one_chip(target, monkeypatch):
    chips = Slice(target, monkeypatch, 1, FW_MEDIUM, jnp.float32)
    check_pass(chips, "fw-medium, 8,192 features, rank 60", 8192, (1, 2, 4, 8, 16, 32, 60), has_fit=False)


def test_the_fit_of_llama_8b_on_eight_chips(target, monkeypatch):
    check_fit(Slice(target, monkeypatch, 8, LLAMA_8B, jnp.bfloat16), "Llama-3-8B, fit of 2 layers", 2)


def test_the_pass_over_text_of_llama_8b_on_eight_chips(target, monkeypatch):
    chips = Slice(target, monkeypatch, 8, LLAMA_8B, jnp.bfloat16)
    sizes = check_pass(chips, "Llama-3-8B, 131,072 features, rank 8", 131_072, (1, 2, 4, 8), has_fit=True)
    assert sum(need.host for need in sizes.needs()) == pytest.approx(76e9, rel=0.01)  # as the manual says
    with pytest.raises(InputError, match="60 eigenvectors of 131,072 features takes .* GB on a device, which has 16.0"):
        limits.checked_budget(dataclasses.replace(sizes, ranks=(1, 2, 4, 8, 16, 32, 60)), None)


@pytest.mark.parametrize("target", ["tpu"], indirect=True)
def test_llama_8b_does_not_fit_one_chip(target, monkeypatch):
    chip = Slice(target, monkeypatch, 1, LLAMA_8B, jnp.bfloat16)
    weights = chip.parts.weights
    harness.record("Llama-3-8B, not split: the weights alone, which do not fit", 1, on_a_chip(weights), V5E_BYTES)
    with pytest.raises(InputError, match="weights take 16.1 GB on a device, which has 16.0 GB"):
        devices.placement([(leaf.shape, on_a_chip(leaf)) for leaf in weights.values()], None, V5E_BYTES // 2)
    # The chip has 16 GiB at the very most. Even that has no room for the weights, the SAE and the logits of one row.
    logits = chip.logits()
    memory = logits.function.trace(*logits.arguments).lower().compile().memory_analysis()
    sae = sae_on(chip, 131_072)
    assert on_a_chip((weights, sae)) + memory.output_size_in_bytes + memory.temp_size_in_bytes > 2**34
