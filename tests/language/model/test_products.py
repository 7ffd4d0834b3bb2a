"""Products with weights of 16 bits, and language models in mixed precision."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bfloat16 import compiled_operands, rounded, set_bfloat16
from families import TINY, altered, expected_of
from numpy.testing import assert_allclose, assert_array_equal
from toy_transformer import write_tokenizer

from jaxbil import InputError, attribute, cli, load_transformer, save_model
from jaxbil.language.model import products
from jaxbil.language.model.parts import Linear

pytestmark = pytest.mark.both_stacks

LLAMA = "llama-tied-bfloat16-sharded"


def factors(dtype, tokens=24):
    """`x`, a weight of 200 outputs, and a gradient for their product."""
    rng = np.random.default_rng(0)
    x, weight, gradient = (rng.standard_normal(shape, np.float32) for shape in [(tokens, 32), (200, 32), (tokens, 200)])
    return x, weight.astype(dtype), gradient


@pytest.mark.parametrize(("tokens", "block"), [(1, 64), (24, 64), (24, 128)])
@pytest.mark.parametrize(("dtype", "transposed"), [(jnp.bfloat16, False), (np.float16, True)])
def test_blocks_give_the_plain_product_and_its_derivatives(dtype, transposed, tokens, block, monkeypatch):
    """The last of four blocks of 64 overlaps the third, and a matrix of two blocks stays whole."""
    monkeypatch.setattr(products, "_BLOCK_NUMBERS", block * 32)
    x, weight, gradient = factors(dtype, tokens)
    wide = weight.astype(float)

    @jax.jit
    def product(x, weight):
        return Linear(weight.T if transposed else weight, transposed=transposed)(x)

    assert_allclose(product(x, weight), x @ wide.T, atol=1e-5)
    assert_allclose(jax.vmap(product, (0, None))(np.stack([x, -x]), weight)[1], -x @ wide.T, atol=1e-5)
    of_x, of_weight = jax.vjp(product, x, weight)[1](gradient)
    assert_allclose(of_x, gradient @ wide, atol=5e-5)
    assert_allclose(np.asarray(of_weight, float), gradient.T.astype(float) @ x, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_vocabulary_is_never_widened_whole(dtype):
    linear = Linear(jax.ShapeDtypeStruct((50_000, 512), dtype))
    program = jax.jit(Linear.__call__).lower(linear, jax.ShapeDtypeStruct((128, 512), jnp.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 50_000 * 512 / 10


@pytest.mark.parametrize(("dtype", "transposed"), [(jnp.bfloat16, False), (np.float16, False), (np.float32, True)])
def test_mixed_precision_rounds_the_factors_and_nothing_else(dtype, transposed, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_NUMBERS", 64 * 32)
    x, weight, _ = factors(dtype)
    linear = Linear(weight.T if transposed else weight, transposed=transposed, in_bfloat16=True)
    product = jax.jit(Linear.__call__)
    assert_allclose(product(linear, x), rounded(x) @ rounded(weight).T, atol=1e-5)
    assert compiled_operands(product, linear, x) == {"bf16"}


def test_a_model_in_mixed_precision_stays_so_when_edited_but_not_when_saved(monkeypatch, tmp_path):
    set_bfloat16(monkeypatch, True)
    tokens, expected = expected_of(LLAMA)
    lm = load_transformer(TINY / LLAMA, mixed_precision=True)
    logits = lm(tokens)
    assert 1e-4 < np.abs(logits - expected["logits"]).max() / np.abs(expected["logits"]).max() < 0.03
    assert_array_equal(lm.with_edit("mlp-out", 0, lambda value, earlier: value)(tokens), logits)
    with pytest.raises(InputError, match="Load the model without mixed_precision"):
        attribute(lm, "{a|b} c", "a")
    save_model(lm, tmp_path / "saved")
    assert_allclose(load_transformer(tmp_path / "saved")(tokens), expected["logits"], atol=1e-4)
    assert_array_equal(load_transformer(tmp_path / "saved", mixed_precision=True)(tokens), logits)


def test_without_the_instructions_a_model_says_so_and_stays_float32(monkeypatch, caplog):
    set_bfloat16(monkeypatch, False)
    tokens, expected = expected_of(LLAMA)
    lm = load_transformer(TINY / LLAMA, mixed_precision=True)
    assert "mixed_precision does nothing" in caplog.text
    assert not lm.in_bfloat16
    assert_allclose(lm(tokens), expected["logits"], atol=1e-4)
    with pytest.raises(InputError, match="mixed_precision must be True or False"):
        load_transformer(TINY / LLAMA, mixed_precision="no")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["quadratic", "circuits"])
def test_a_run_records_its_products_and_never_mixes_them(command, monkeypatch, tmp_path, capsys):
    write_tokenizer(altered(LLAMA, tmp_path / "lm"))
    words = np.random.default_rng(0).choice(list("abcdefgh"), (400, 12))
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": " ".join(row)}) for row in words))
    text = ["--text", str(tmp_path / "text.jsonl")]
    own = {
        "quadratic": [*text, "--layers", "0"],
        "circuits": [*text, "--layer", "0", "--neurons", "0", "--ablations", "0", "--no-explore"],
    }
    arguments = [command, str(tmp_path / "lm"), *own[command], "--out", str(tmp_path / "run")]
    set_bfloat16(monkeypatch, True)
    assert not cli.main([*arguments, "--mixed-precision"])
    assert json.loads((tmp_path / "run" / "results.json").read_text())["products"] == ["bfloat16"]
    set_bfloat16(monkeypatch, False)
    for again in (arguments, [*arguments, "--mixed-precision"]):
        assert cli.main(again)
        assert "products_in_bfloat16 is true there and false here" in capsys.readouterr().err
