"""Samples of documents, and the rows that they are packed into."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from quadratic_reference import CONTEXT, hash_of, padded, random_texts, with_tokenizer

from jaxbil import load_transformer
from jaxbil.language.text.documents import Census, Distinct, draw, hashed
from jaxbil.language.text.tokens import Rows, pack

TEXTS = random_texts(600)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_transformer(with_tokenizer("llama", tmp_path_factory.mktemp("llama"))).tokenizer


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[::-1], sorted(TEXTS * 2)], ids=["as-is", "reversed", "repeated"])
def test_a_sample_is_the_documents_of_the_lowest_hashes_in_any_order_of_the_text(tokenizer, texts):
    sample = draw(texts, tokenizer, CONTEXT, 200)
    lowest = sorted(TEXTS, key=lambda text: hashed(text.encode()))[: len(sample.documents)]
    tokens, counted = padded(lowest)
    assert sample.hashes.tolist() == list(map(hash_of, lowest))
    assert_array_equal(np.concatenate(sample.documents), tokens[tokens > 0])
    assert counted[: len(lowest) - 1].sum() < 200 <= counted.sum() == sample.tokens


@pytest.mark.parametrize("seed", range(3))
def test_texts_that_the_model_reads_alike_are_drawn_once_however_many_they_are(tokenizer, seed):
    opening = "a b " * CONTEXT
    texts = [*TEXTS, *(text.replace(" ", "  ") for text in TEXTS), *(opening + text for text in TEXTS * 3)]
    expected = list(dict.fromkeys(map(hash_of, sorted(texts, key=lambda text: hashed(text.encode())))))
    sample = draw(np.random.default_rng(seed).permutation(texts).tolist(), tokenizer, CONTEXT, 2000)
    assert sample.hashes.tolist() == expected[: len(sample.hashes)]
    assert 2000 <= sample.tokens < 2000 + CONTEXT


def test_a_split_loses_no_document_and_a_later_draw_skips_those_seen(tokenizer):
    first, rest = draw(TEXTS, tokenizer, CONTEXT, 10**6).split(100)
    assert 100 <= first.tokens < 100 + CONTEXT
    assert draw(TEXTS, tokenizer, CONTEXT, 10**6, seen=first.hashes).hashes.tolist() == rest.hashes.tolist()


def test_each_document_passes_once_and_the_census_says_what_became_of_the_others(tokenizer):
    long = "a b " * CONTEXT
    texts = ["a b", "c", "a  b", long + "c", "d", long + "d", "d", "e"]
    distinct = Distinct(tokenizer, CONTEXT, seen=np.array([hash_of("d")]))
    assert list(distinct(texts)) == list(distinct.again(texts)) == ["a b", "c", long + "c", "e"]
    assert distinct.census == Census(CONTEXT, documents=4, cut=1, repeats=3, seen=1)


def test_memory_does_not_grow_with_the_text(tokenizer):
    def peak(count):
        tracemalloc.start()
        spelt = (" ".join("abcdefghij"[int(digit)] for digit in str(number)) for number in range(count))
        draw((f"{number} {TEXTS[0]}" for number in spelt), tokenizer, CONTEXT, 200)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert 1.5 * peak(10_000) > peak(100_000)


def test_packing_keeps_each_document_whole_and_wastes_little():
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 100, size) for size in rng.integers(2, 65, 500)]
    rows = pack(documents, 64)
    for number, document in enumerate(documents):
        [row] = set(np.nonzero(rows.documents == number)[0])
        assert_array_equal(rows.tokens[row, rows.documents[row] == number], document)
        assert_array_equal(rows.positions[row, rows.documents[row] == number], range(len(document)))
    assert list(map(list, rows.by_document(rows.tokens))) == list(map(list, documents))
    assert rows.span == range(500)
    numbered = Rows.numbered(rows.tokens, rows.positions)
    assert sorted(map(list, numbered.by_document(rows.tokens))) == sorted(map(list, documents))
    tokens = sum(map(len, documents))
    assert (rows.counted.sum(), rows.followed.sum()) == (tokens - 500, tokens - 1000)
    assert tokens > 0.9 * rows.tokens.size
