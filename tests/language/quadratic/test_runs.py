"""`jaxbil quadratic`, and the fits that it stores."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
from families import TINY
from helpers import FIXTURES, contents
from numpy.testing import assert_allclose
from quadratic_reference import (
    CONTEXT,
    decoder_mlp,
    evaluated,
    evaluated_linear,
    hash_of,
    outputs,
    padded,
    random_texts,
    silu,
    unexplained,
    with_tokenizer,
)

import jaxbil
from jaxbil.cli import main
from jaxbil.errors import InputError, StorageError
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.quadratic import errors, fitting, regression
from jaxbil.language.quadratic import page as page_module
from jaxbil.language.quadratic.approximation import Replace
from jaxbil.language.quadratic.study import QuadraticAnalysis

TEXTS = random_texts(300)
OTHER_TEXTS = random_texts(40, seed=1, letters=list("abcdef"))
COLUMNS = ["unexplained", "unexplained_linear", "kl", "kl_linear", "kl_mean", "unexplained_mean"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def lm(model):
    return jaxbil.load_transformer(model)


@pytest.fixture(scope="module")
def quadratic(model, tmp_path_factory):
    """The command, on enough tokens for several batches."""
    text = write_text(tmp_path_factory.mktemp("text"), TEXTS)

    def command(out, *options):
        usual = ["--text", text, "--context", CONTEXT, "--fit-tokens", 10_000]
        return main(list(map(str, ["quadratic", model, "--out", out, *usual, *options])))

    return command


@pytest.fixture(scope="module")
def both_layers(quadratic, tmp_path_factory):
    out = tmp_path_factory.mktemp("both") / "run"
    assert quadratic(out) == 0
    return out


@pytest.fixture
def summed_tokens(monkeypatch):
    """How many tokens enter a layer's sums during the test, batch by batch."""
    counts = []
    add_tokens = regression.add_tokens

    def counting(sums, counted, *values):
        counts.append(counted.sum())
        return add_tokens(sums, counted, *values)

    monkeypatch.setattr(regression, "add_tokens", counting)
    return counts


def write_text(folder, texts):
    path = folder / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def table(run):
    return pd.read_csv(run / "layers.csv", index_col="layer")


def assert_same_fit(fit, other, tolerance=1e-4):
    """Passes over other layers are compiled apart, and may round otherwise."""
    assert fit.tokens == other.tokens
    assert_close = functools.partial(assert_allclose, rtol=0, atol=tolerance)
    jax.tree.map(assert_close, (fit.form, fit.linear), (other.form, other.linear))


def test_the_stored_fits_and_errors_are_those_of_one_layer_at_a_time_on_disjoint_documents(lm, both_layers):
    runs = jaxbil.load_runs(both_layers)
    assert table(both_layers).columns.tolist() == COLUMNS
    for layer in (0, 1):
        stored = jaxbil.load_quadratic(runs, layer, lm)
        fitted = [text for text in TEXTS if hash_of(text) in stored._text.hashes]
        assert_same_fit(stored, jaxbil.fit_quadratic(lm, layer, fitted, tokens=10_000, context=CONTEXT))
        error = stored.error(set(TEXTS) - set(fitted))
        assert runs.results["data"]["tokens"] == {"fit": stored.tokens, "held_out": error.pop("tokens"), "other": None}
        assert table(both_layers).loc[layer].to_dict() == pytest.approx(error, rel=1e-3)


def test_the_divergence_with_several_layers_replaced_is_that_of_the_edited_model(lm, both_layers):
    first, second = (jaxbil.load_quadratic(both_layers, layer, lm) for layer in (0, 1))
    edited = first.replaced().with_edit("mlp-raw", 1, Replace(second.form), first_token=False)
    tokens, counted = padded([text for text in TEXTS if hash_of(text) not in first._text.hashes])
    real, found = (scipy.special.softmax(np.asarray(model(tokens), np.float64), -1) for model in (lm, edited))
    losses = jaxbil.load_runs(both_layers).record(QuadraticAnalysis).held_out.losses
    stored = losses.set_index(["layers", "stand_in"])["kl"]["0 1", "quadratic"]
    assert stored == pytest.approx(scipy.special.rel_entr(real, found).sum(-1)[counted].mean(), rel=1e-3)


def test_an_interrupted_pass_resumes_to_the_same_fit(quadratic, both_layers, tmp_path, monkeypatch, summed_tokens):
    save_sums = fitting._save_sums

    def save_and_stop(*arguments):
        save_sums(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "_SAVE_SECONDS", 0)
        patch.setattr(fitting, "_save_sums", save_and_stop)
        assert quadratic(tmp_path) != 0
    tokens = jaxbil.load_quadratic(both_layers, 0).tokens
    assert 0 < sum(summed_tokens) < 2 * tokens
    with pytest.raises(InputError, match="holds no finished fit"):
        jaxbil.load_quadratic(tmp_path, 0)

    assert quadratic(tmp_path) == 0
    assert sum(summed_tokens) == 2 * tokens
    for layer in (0, 1):
        assert_same_fit(jaxbil.load_quadratic(tmp_path, layer), jaxbil.load_quadratic(both_layers, layer), tolerance=0)
    assert not list(tmp_path.rglob("sums*"))


def test_adding_a_layer_fits_only_that_layer(quadratic, both_layers, tmp_path, summed_tokens):
    assert quadratic(tmp_path, "--layers", 1) == 0
    with pytest.raises(InputError, match="no fit of layer 0, but of: 1"):
        jaxbil.load_quadratic(tmp_path, 0)
    assert quadratic(tmp_path) == 0
    assert sum(summed_tokens) == 2 * jaxbil.load_quadratic(tmp_path, 0).tokens
    pd.testing.assert_frame_equal(table(tmp_path), table(both_layers), rtol=1e-3)


def test_another_text_is_measured_with_the_same_fits_and_without_the_documents_that_they_saw(
    lm, quadratic, both_layers, tmp_path, summed_tokens, capsys
):
    run = shutil.copytree(both_layers, tmp_path / "run")
    fit = jaxbil.load_quadratic(run, 1, lm)
    seen = [text for text in TEXTS if hash_of(text) in fit._text.hashes]
    assert quadratic(run, "--other-text", write_text(tmp_path, seen)) != 0
    assert "a fit or an SAE has seen them: 240" in capsys.readouterr().err

    assert quadratic(run, "--other-text", write_text(tmp_path, seen + OTHER_TEXTS)) == 0
    assert not summed_tokens
    error = fit.error(OTHER_TEXTS)
    expected = {**table(both_layers).loc[1], **{f"other_{column}": error[column] for column in COLUMNS}}
    assert table(run).loc[1].to_dict() == pytest.approx(expected, rel=1e-4)
    page = (run / "report.html").read_text()
    for part in ("Each layer on the other text", f"{error['unexplained']:.3f}", f"{expected['kl_mean']:.4f}"):
        assert part in page
    medians = table(run)[["other_unexplained", "other_unexplained_linear"]].median()
    printed = " ".join(capsys.readouterr().out.split())
    assert re.search("The other text is .*{:.1%} .*{:.1%}".format(*medians), printed)


def test_a_poor_fit_on_the_other_text_is_warned_of(quadratic, both_layers, tmp_path, monkeypatch):
    run = shutil.copytree(both_layers, tmp_path / "run")
    assert quadratic(run, "--other-text", write_text(tmp_path, OTHER_TEXTS)) == 0
    missed = table(run)["other_unexplained"]
    monkeypatch.setattr(page_module, "POOR_FIT", missed.mean())
    warning = page_module.make_page(jaxbil.load_runs(run)).warnings[-1]
    assert f"on the other text in these layers: {missed.idxmax()}." in warning


def test_one_half_and_all_of_the_layers_are_replaced():
    labels = errors.labelled_losses(pd.DataFrame(), [0, 2, 3, 4, 7, 9])
    assert labels[["replaced", "layers"]][::3].to_numpy().tolist() == [[1, "4"], [3, "2 4 9"], [6, "0 2 3 4 7 9"]]


def test_too_little_text_is_refused_and_changes_nothing(quadratic, both_layers, tmp_path, capsys):
    short = write_text(tmp_path, ["a", "b", "c", "d", "e"])
    before = contents(both_layers)
    for out in (tmp_path / "new", both_layers):
        assert quadratic(out, "--text", short, "--overwrite") != 0
        assert "Give more text; a fifth of it is held out" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    assert contents(both_layers) == before


def test_a_fit_is_refused_for_another_model_and_has_no_error_without_one(lm, both_layers):
    for other in (jaxbil.load_transformer(TINY / "mistral"), jaxbil.load_quadratic(both_layers, 0, lm).replaced()):
        with pytest.raises(InputError, match="of another model"):
            jaxbil.load_quadratic(both_layers, 0, other)
    with pytest.raises(InputError, match="needs the fit's language model"):
        jaxbil.load_quadratic(both_layers, 0).error(OTHER_TEXTS)
    with pytest.raises(InputError, match="no fit of layer 1.0"):
        jaxbil.load_quadratic(both_layers, 1.0)
    with pytest.raises(InputError, match="The layer comes before the model"):
        jaxbil.load_quadratic(both_layers, other, 0)


def test_asking_a_run_of_fits_for_a_model_names_what_it_holds(both_layers, tmp_path, capsys):
    assert main(["export", str(both_layers), str(tmp_path / "out"), "--spectrum"]) != 0
    assert "holds quadratic fits" in capsys.readouterr().err
    with pytest.raises(InputError, match="Narrow it down by layer"):
        jaxbil.load_runs(both_layers).model()


def test_a_damaged_fit_is_computed_again_as_its_message_says(quadratic, both_layers, tmp_path):
    run = shutil.copytree(both_layers, tmp_path / "run")
    [arrays] = run.glob("**/fit/layer-1/0/arrays")
    shutil.rmtree(arrays)
    with pytest.raises(StorageError, match="is damaged.*delete .*results.json"):
        jaxbil.load_quadratic(run, 1)
    (run / "results.json").unlink()
    assert quadratic(run) == 0
    assert_same_fit(jaxbil.load_quadratic(run, 1), jaxbil.load_quadratic(both_layers, 1))


def test_a_fit_of_format_2_opens_with_its_model(lm):
    """The stored run fitted layer 1 of the tiny Llama on such text."""
    run = FIXTURES / "format-2" / "runs" / "quadratic"
    fit = jaxbil.load_quadratic(run, 1, lm)
    tokens, counted = padded(TEXTS[:150])
    x = np.asarray(lm.activations(tokens, "mlp-in", 1), np.float64)[counted]
    y = outputs(decoder_mlp(lm, 1), silu, x)
    found = [unexplained(evaluated(fit.form, x), y), unexplained(evaluated_linear(fit, x), y)]
    assert_allclose(found, jaxbil.load_runs(run).table.loc[0, COLUMNS[:2]], rtol=0.25)


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}},
        {"post_processor": None},
        {"pre_tokenizer": {"type": "WhitespaceSplit"}},
        {"decoder": {"type": "Fuse"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_tokenizer_makes_another_run_and_needs_another_fit(model, both_layers, tmp_path, change):
    folder = shutil.copytree(model, tmp_path / "model")
    settings = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps({**settings, **change}))
    stored = jaxbil.load_runs(both_layers).config
    config = jaxbil.QuadraticConfig(model=folder, **{key: stored[key] for key in ("dataset", "context", "fit_tokens")})
    with pytest.raises(StorageError, match="another config.*tokenizing_fingerprint"):
        jaxbil.run_experiment(config, both_layers)
    with pytest.raises(InputError, match="another tokenizer"):
        jaxbil.load_quadratic(both_layers, 0, jaxbil.load_transformer(folder))


def test_using_a_tokenizer_does_not_make_it_another(model, both_layers):
    lm = jaxbil.load_transformer(model)
    lm.tokenizer(["a", "a b c"], padding=True, truncation=True, max_length=4)
    assert jaxbil.load_quadratic(both_layers, 0, lm).layer == 0


def test_circuits_refuse_the_fit_of_a_model_that_differs_in_any_weight(lm, both_layers):
    name = "model.layers.0.mlp.down_proj.weight"
    other = Transformer(lm.config, {**lm.weights(), name: 2 * lm.weights()[name]}, lm._tokenizer)
    for fit in (jaxbil.load_quadratic(both_layers, 0), jaxbil.load_quadratic(both_layers, 0, lm)):
        with pytest.raises(InputError, match="another model"):
            jaxbil.Circuits(other, 0, directions=np.ones(12), fit=fit)
        edited_later = lm.with_edit("mlp-out", 1, lambda value, _: 0 * value)
        assert jaxbil.Circuits(edited_later, 0, directions=np.ones(12), fit=fit).form.n_outputs == 1


def test_a_stored_fit_that_counted_outlying_tokens_opens_and_enters_no_new_score(lm, tmp_path):
    run = shutil.copytree(FIXTURES / "format-2" / "runs" / "quadratic", tmp_path / "run")
    fit = jaxbil.load_quadratic(run, 1, lm)
    assert_allclose(
        fit.replaced().activations([1, 5], "mlp-raw", 1)[1], fit.form(lm.activations([1, 5], "mlp-in", 1))[1], 1e-4
    )
    for measure in (lambda: fit.error(OTHER_TEXTS), lambda: jaxbil.Circuits(lm, 1, tokens="c", fit=fit)):
        with pytest.raises(InputError, match="earlier jaxbil.*Fit the layer again"):
            measure()
    assert main(["report", str(run)]) == 0
    assert "An earlier jaxbil made this run" in (run / "report.html").read_text()


def test_a_stored_run_that_counted_outlying_tokens_takes_no_new_results(quadratic, tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "format-2" / "runs" / "quadratic", tmp_path / "run")
    (run / ".lock").touch()
    before = contents(run)
    assert quadratic(run) == 2
    assert "earlier jaxbil" in capsys.readouterr().err
    assert contents(run) == before


def test_text_in_another_encoding_is_refused_until_that_is_named(quadratic, both_layers, tmp_path, capsys):
    (tmp_path / "other.txt").write_bytes("\n".join(f"{text} \u044f" for text in OTHER_TEXTS).encode("cp1251"))
    run = shutil.copytree(both_layers, tmp_path / "run")
    assert quadratic(run, "--other-text", tmp_path / "other.txt") == 2
    assert "--encoding" in capsys.readouterr().err
    assert quadratic(run, "--other-text", tmp_path / "other.txt", "--encoding", "cp1251") == 0
