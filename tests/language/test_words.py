"""The parser of tokens and their differences, on each kind of tokenizer."""

import numpy as np
import pytest
from families import altered
from helpers import shared_data
from numpy.testing import assert_allclose
from scipy import special
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxbil import InputError, load_transformer
from jaxbil.language.circuits.config import CircuitSettings
from jaxbil.language.circuits.outputs import directions_of
from jaxbil.language.circuits.request import check_words
from jaxbil.language.text.files import documents
from jaxbil.language.words import Logit, directions, unembedding


def bpe(space, newline, **options):
    """With and without a space, "no" and "on" are tokens. "go" is one only with it, and "og" only without."""
    merges = [("n", "o"), ("o", "n"), (space, "no"), (space, "on"), (space, "."), (space, "g"), (space + "g", "o")]
    merges.append(("o", "g"))
    names = [space, newline, ".", "7", "a", "n", "o", "g", *map("".join, merges)]
    return Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges, **options))


def sentencepiece(legacy):
    tokenizer = bpe("▁", "<0x0A>", byte_fallback=True)
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level(prefix):
    tokenizer = bpe("Ġ", "Ċ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def model_with(tokenizer, folder):
    tokenizer.save(str(altered("llama", folder) / "tokenizer.json"))
    return load_transformer(folder)


@pytest.fixture(scope="module", params=[(kind, flag) for kind in (sentencepiece, byte_level) for flag in (False, True)])
def lm(request, tmp_path_factory):
    kind, flag = request.param
    return model_with(kind(flag), tmp_path_factory.mktemp("model"))


def test_a_token_is_the_one_of_running_text(lm):
    expected = {" ": 0, "\n": 1, ".": 2, "7": 3, "no": 8, " no": 10, " .": 12, "go": 14, " go": 14, "og": 15}
    assert {word: Logit.of(lm, word).token for word in expected} == expected
    for word in ("", " og", " 7", "no ", "no no", "z", "no-on"):
        with pytest.raises(InputError, match="not one token"):
            Logit.of(lm, word)


def test_the_words_of_a_difference_begin_alike(lm, caplog):
    expected = {" no - on": (10, 11), "no - go": (10, 14), " no - .": (10, 2), ". - go": (2, 14), ". - \n": (2, 1)}
    assert {words: Logit.of(lm, words) for words in expected} == expected
    assert not caplog.text
    assert Logit.of(lm, "no - on") == Logit.of(lm, "no", "on") == (8, 9)
    assert "The word in a sentence is ' no'" in caplog.text
    with pytest.raises(InputError, match="begin alike"):
        Logit.of(lm, "og - go")


def test_word_pieces(tmp_path):
    names = ["[UNK]", "a", "not", "##not", "##ing", "."]
    tokenizer = Tokenizer(models.WordPiece({name: index for index, name in enumerate(names)}))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    lm = model_with(tokenizer, tmp_path)
    assert [Logit.of(lm, word).token for word in (" not", "Not", "##not", "ing", ".")] == [2, 2, 3, 4, 5]
    for word in ("zebra", " ing", "\n", "##zebra"):
        with pytest.raises(InputError, match="not one token"):
            Logit.of(lm, word)


def test_every_way_of_naming_a_token_gives_the_same_direction(tmp_path):
    lm = model_with(sentencepiece(False), tmp_path)
    rows = np.asarray(lm.weights()["lm_head.weight"], np.float64) * np.asarray(lm.weights()["model.norm.weight"])
    plain = np.asarray(lm.weights()["lm_head.weight"], np.float64)
    length = min(16, lm.config.n_ctx)
    random = np.random.default_rng(0).integers(len(lm.tokenizer), size=(512 // length, length))
    logits = np.asarray(lm(random, np.ones_like(random)), np.float64)[:, 1:]
    common = special.softmax(logits, -1).mean((0, 1)) @ plain - plain.mean(0)
    lone = plain[2] - plain.mean(0)
    lone -= common * (common @ lone) / (common @ common)
    ways = [
        lambda words: directions_of(lm, 0, words).readout[0],
        lambda words: check_words(lm, 0, CircuitSettings(unembed=words)).popitem()[1],
        lambda words: unembedding(lm, words, None),
        lambda words: unembedding(lm, *[*words.split(" - "), None][:2]),
    ]
    for direction in ways:
        assert_allclose(direction("."), lone * np.asarray(lm.weights()["model.norm.weight"]), atol=1e-5)
        assert_allclose(direction("no - on"), rows[8] - rows[9], atol=1e-6)
        with pytest.raises(InputError, match="from itself"):
            direction("no - no")
    assert list(check_words(lm, 0, CircuitSettings(unembed="no - go"))) == ["unembed “ no” - “ go”"]


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.real_models
def test_a_tokens_direction_is_not_that_of_all_common_words():
    lm = load_transformer("HuggingFaceTB/SmolLM2-135M")
    stories = list(documents(shared_data("tinystories") / "valid.jsonl.gz"))[:12]
    tokens = np.array([ids[:96] for ids in lm.tokenizer(stories)["input_ids"] if len(ids) >= 96])
    written = np.asarray(lm.activations(tokens, "mlp-out", 15))[:, 1:].reshape(-1, 576)
    logits = [Logit.of(lm, word) for word in (" not", " the", " never")]
    gain = np.asarray(lm.weights()["model.norm.weight"], np.float32)
    plain = np.corrcoef([written @ (gain * logit.row(lm)) for logit in logits])
    ours = np.corrcoef([written @ direction for direction in directions(lm, logits)])
    assert plain[0, 1] > 0.7 and abs(ours[0, 1]) < 0.3 < ours[0, 2]


def test_outputs_are_identified_by_their_directions_and_not_by_their_names(tmp_path):
    lm = model_with(sentencepiece(False), tmp_path)
    first, second = (
        directions_of(lm, 0, None, directions={"stop": unembedding(lm, word, None)}) for word in (".", " .")
    )
    assert first.fingerprints() != second.fingerprints()
