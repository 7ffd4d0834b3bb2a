"""Fits of a language model's MLPs on text. The references read one document a row, where the fit packs them."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from quadratic_reference import (
    CONTEXT,
    assert_is_the_reference_fit,
    decoder_mlp,
    evaluated,
    evaluated_linear,
    gelu_tanh,
    in_float64,
    outputs,
    padded,
    random_texts,
    silu,
    unexplained,
    with_tokenizer,
)
from toy_transformer import write_tokenizer, write_transformer

from jaxbil import fit_quadratic, load_transformer
from jaxbil.errors import DataError, InputError
from jaxbil.language.passes import ForwardPass
from jaxbil.language.quadratic import errors
from jaxbil.language.text.documents import draw

TEXTS = random_texts(150)
NEW_TEXTS = random_texts(60, seed=1, letters=list("abcdef"))
LAST = 1


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load_transformer(with_tokenizer("llama", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="module")
def fit(llama):
    return fit_on_all(llama, LAST)


def fit_on_all(lm, layer):
    return fit_quadratic(lm, layer, TEXTS, tokens=10_000, context=CONTEXT, progress=False)


def inputs_of(lm, layer, texts=TEXTS):
    tokens, counted = padded(texts)
    return np.asarray(lm.activations(tokens, "mlp-in", layer), np.float64)[counted]


def normed(x, gain):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.05) * gain


def log_probabilities(llama, tokens, stand_in=None):
    """The model from its last MLP on, with the stand-in in that MLP's place on all but the first token."""
    weights = in_float64(llama.weights())
    residual = np.asarray(llama.activations(tokens, "resid-mid", LAST), np.float64)
    x = normed(residual, weights["model.layers.1.post_attention_layernorm.weight"])
    y = outputs(decoder_mlp(llama, LAST), silu, x)
    if stand_in is not None:
        y[:, 1:] = stand_in(x[:, 1:])
    logits = normed(residual + y, weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    return scipy.special.log_softmax(logits, -1)


def stand_ins(llama, fit):
    """By the endings of their keys."""
    mean = outputs(decoder_mlp(llama, LAST), silu, inputs_of(llama, LAST)).mean(0)
    return {
        "": lambda x: evaluated(fit.form, x),
        "_linear": lambda x: evaluated_linear(fit, x),
        "_mean": lambda x: mean,
    }


def test_a_llama_with_biases_is_fitted_on_all_but_first_tokens(llama, fit):
    assert_is_the_reference_fit(fit, decoder_mlp(llama, LAST), silu, inputs_of(llama, LAST))


def test_a_gemma_is_fitted_before_the_norm_that_follows_its_mlp(tmp_path):
    gemma = load_transformer(with_tokenizer("gemma2", tmp_path))
    assert_is_the_reference_fit(fit_on_all(gemma, 0), decoder_mlp(gemma, 0), gelu_tanh, inputs_of(gemma, 0))


def test_a_gpt2_is_fitted_from_its_transposed_and_ungated_weights(tmp_path):
    gpt2 = load_transformer(with_tokenizer("gpt2", tmp_path))
    own = {name.partition("h.0.mlp.")[2]: array for name, array in in_float64(gpt2.weights()).items()}
    weights = {"up": own["c_fc.weight"].T, "up_bias": own["c_fc.bias"]}
    weights.update(down=own["c_proj.weight"].T, down_bias=own["c_proj.bias"])
    assert_is_the_reference_fit(fit_on_all(gpt2, 0), weights, gelu_tanh, inputs_of(gpt2, 0))


def test_a_bilinear_transformers_fit_is_its_own_form(tmp_path):
    write_transformer(tmp_path, bias=True)
    write_tokenizer(tmp_path)
    lm = load_transformer(tmp_path)
    form = fit_quadratic(lm, 0, TEXTS, progress=False).form
    for name, array in vars(lm.interaction(0)).items():
        assert_array_equal(getattr(form, name), array)
    with pytest.raises(InputError, match="edit of mlp-hidden.*without that edit"):
        fit_quadratic(lm.with_edit("mlp-hidden", 0, lambda value, _: 0 * value), 0, TEXTS)


def test_a_llama_without_an_activation_has_an_exact_form(tmp_path):
    lm = load_transformer(with_tokenizer("llama", tmp_path, hidden_act="linear"))
    x = np.random.default_rng(0).standard_normal((20, 12))
    assert_allclose(evaluated(lm.interaction(0), x), outputs(decoder_mlp(lm, 0), lambda gate: gate, x), atol=1e-4)


def test_the_errors_equal_the_reference(llama, fit, caplog):
    tokens, counted = padded(NEW_TEXTS)
    x = inputs_of(llama, LAST, NEW_TEXTS)
    y = outputs(decoder_mlp(llama, LAST), silu, x)
    real = log_probabilities(llama, tokens)
    expected = {"tokens": counted.sum()}
    for ending, stand_in in stand_ins(llama, fit).items():
        expected[f"unexplained{ending}"] = unexplained(stand_in(x), y)
        divergence = np.sum(np.exp(real) * (real - log_probabilities(llama, tokens, stand_in)), -1)
        expected[f"kl{ending}"] = divergence[counted].mean()
    assert fit.error(NEW_TEXTS) == pytest.approx(expected, rel=1e-3)
    assert not caplog.records


def test_the_loss_is_over_tokens_that_are_followed_within_their_document(llama, fit):
    rows = draw(NEW_TEXTS, llama.tokenizer, CONTEXT, 10_000).rows()
    comparison = errors.Comparison(ForwardPass(llama), {LAST: fit._approximation}, rows)
    losses = errors.labelled_losses(comparison.replaced_losses(), [LAST])
    tokens, counted = padded(NEW_TEXTS)

    def loss(stand_in=None):
        chosen = np.take_along_axis(log_probabilities(llama, tokens, stand_in)[:, :-1], tokens[:, 1:, None], -1)
        return -chosen[counted[:, :-1] & counted[:, 1:]].mean()

    assert losses["stand_in"].tolist() == ["quadratic", "linear", "mean"]
    assert_allclose(losses["loss"], [loss(stand_in) for stand_in in stand_ins(llama, fit).values()], rtol=1e-5)
    assert_allclose(losses["real_loss"], loss(), rtol=1e-5)


def test_a_replaced_model_keeps_the_real_mlp_on_the_first_token(llama, fit):
    tokens = padded(NEW_TEXTS)[0]
    for by, stand_in in zip(("quadratic", "linear", "mean"), stand_ins(llama, fit).values(), strict=True):
        found = scipy.special.log_softmax(np.asarray(fit.replaced(by)(tokens)), -1)
        assert_allclose(found, log_probabilities(llama, tokens, stand_in), atol=1e-4)
    with pytest.raises(InputError, match="cannot be replaced by 'lineal'.*linear"):
        fit.replaced("lineal")


def test_an_error_leaves_out_seen_text_and_is_refused_without_any_other(fit):
    assert fit.error([*TEXTS[:30], *NEW_TEXTS[:2] * 3]) == fit.error(NEW_TEXTS[:2])
    with pytest.raises(DataError, match="has seen them: 150.*other text than the fit's own"):
        fit.error(TEXTS)
    with pytest.raises(InputError, match="too short"):
        fit.error([" "])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"text": TEXTS[:1] * 500}, DataError, "distinct documents: 1, .*repeats.*499.*Give more text"),
        ({"text": []}, DataError, "distinct documents: 0"),
        ({"text": [f"{'a b ' * 9}{text}" for text in TEXTS], "context": 16}, DataError, "first 16 tokens.*opening"),
        ({"tokens": 10, "context": 4}, DataError, "Too little text.*Raise tokens"),
        ({"layer": 2}, InputError, "layer must be from 0 to 1"),
        ({"context": 1}, InputError, "context must be at least 2"),
        ({"text": None}, InputError, "Fit a language model on text"),
        ({"lm": "gpt2"}, InputError, "Expected a transformer.*got str"),
    ],
)
def test_what_cannot_be_fitted_is_refused(llama, arguments, error, message):
    with pytest.raises(error, match=message):
        fit_quadratic(**{"lm": llama, "layer": 0, "text": TEXTS, **arguments})


def test_an_edit_of_the_gate_is_refused(llama):
    with pytest.raises(InputError, match="edit of mlp-gate.*without that edit"):
        fit_on_all(llama.with_edit("mlp-gate", 0, lambda value, _: -value), 0)
