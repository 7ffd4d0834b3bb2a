import numpy as np
import pytest
from planted import stories

import jaxbil
from jaxbil.experiments.language.corpus import open_corpus, train_tokenizer


@pytest.fixture(scope="module")
def run(language_run):
    return language_run


def test_ablating_the_negation_circuit_breaks_negated_sentences_alone(run):
    table = run.tables["negation"].groupby("edit").mean()
    assert table.loc["none"].tolist() == [1, 1]
    assert table.loc["the product of negation and sentiment", "negated"] < 0.6
    assert table.loc["the product of negation and sentiment", "plain"] > 0.95
    assert table.loc["the product of two random directions", "negated"] > 0.75
    assert run.tables["leading"]["reason"][0] == "negation x sentiment"


def test_the_saved_models_are_those_that_were_analysed(run):
    lm, folder = run.model(), run.path / "models" / "seed-0"
    assert lm.generate("The cake was not good.", temperature=0) == "The cake was not good. :("
    valid = list(open_corpus("negation").valid())
    for name, version in (("sae-out-v0", 0), ("sae-out", 4)):
        table = jaxbil.Circuits(lm, 0, jaxbil.load_sae(folder / name), jaxbil.load_sae(folder / "sae-in")).correlation(
            valid
        )
        assert table["count"].tolist() == run.tables["sae_training"].query(f"version == {version}")["count"].tolist()
    unexplained = run.tables["sae_training"].groupby("version")["unexplained"].first()
    assert unexplained[4] < min(0.1, unexplained[0] / 2)
    # Chance is in the thing, the adverb and the adjective: 8 * 4 * 8 choices over 8 predictions.
    assert run.table["loss"][0] == pytest.approx(np.log(256) / 8, abs=0.03)


def test_a_saved_model_is_analysed_on_another_corpus_but_never_over_itself(run, tmp_path):
    (tmp_path / "other.txt").write_text("The soup was not bad. :)\n" * 9)
    saved = run.path / "models" / "seed-0"
    paths = {"model": saved / "transformer", "sae_out": saved / "sae-out", "dataset": tmp_path / "other.txt"}
    config = jaxbil.CircuitsConfig(**paths, layer=0, ranks=2, leading=1, ablations=0)
    with pytest.raises(jaxbil.StorageError, match="would delete"):
        jaxbil.run_experiment(config, run.path, overwrite=True)
    assert len(jaxbil.compare_circuits([run, jaxbil.run_experiment(config, tmp_path / "run")], [0])) == 2


def test_validation_text_is_held_out(tmp_path):
    (tmp_path / "interval.txt").write_text("\n".join(map(str, range(40))))
    corpus = open_corpus(str(tmp_path))
    assert (list(corpus.valid()), len(list(corpus.train()))) == (["0", "20"], 38)
    (tmp_path / "Stories-valid.txt").write_text("held")
    corpus = open_corpus(str(tmp_path))
    assert (list(corpus.valid()), len(list(corpus.train()))) == (["held"], 40)


def test_the_tokenizer_is_the_same_each_time_and_loses_nothing():
    first, second = (train_tokenizer(iter(stories(200)), 270) for _ in range(2))
    assert first.get_vocab() == second.get_vocab()
    assert first.decode(first("naïve 🙂\n")["input_ids"], skip_special_tokens=True) == "naïve 🙂\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 3}, "must split into heads"),
        ({"layer": 1}, "layer must be from 0 to 0"),
        ({"sae_batch_size": 10**5}, "lower sae_batch_size"),
        ({"batch_size": 10**5}, "Give more text"),
        ({"unembed": "zebra"}, "not one token"),
        ({"prompts": "not"}, "both prompts and against"),
        ({"dataset": "tinystories"}, "Put TinyStories"),
    ],
)
def test_mistakes_are_named_before_training(change, message, tmp_path):
    with pytest.raises(jaxbil.JaxbilError, match=message):
        jaxbil.run_experiment(jaxbil.load_config("language.py:quick", **change), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_published_models_have_configs_that_ask_for_text(tmp_path):
    config = jaxbil.load_config("language.py:fw-medium")
    assert (config.layer, config.sae_out) == (10, "tdooms/fw-medium-scope/10-mlp-out-x8-k30")
    with pytest.raises(jaxbil.ConfigError, match="Give the text"):
        jaxbil.run_experiment(config, tmp_path)
