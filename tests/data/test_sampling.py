"""Samples of documents, and the rows that they are packed into."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from quadratic_reference import CONTEXT, padded, random_texts, with_tokenizer

from jaxbil import load_transformer
from jaxbil.data.packing import pack
from jaxbil.data.sampling import draw, lot, unseen

TEXTS = random_texts(600)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_transformer(with_tokenizer("llama", tmp_path_factory.mktemp("llama"))).tokenizer


@pytest.mark.parametrize("texts", [TEXTS, TEXTS[::-1], sorted(TEXTS * 2)], ids=["as-is", "reversed", "repeated"])
def test_a_sample_is_the_documents_of_the_lowest_lots_in_any_order_of_the_text(tokenizer, texts):
    sample = draw(texts, tokenizer, CONTEXT, 200)
    lowest = sorted(TEXTS, key=lot)[: len(sample.documents)]
    tokens, counted = padded(lowest)
    assert sample.lots.tolist() == list(map(lot, lowest))
    assert_array_equal(np.concatenate(sample.documents), tokens[tokens > 0])
    assert counted[: len(lowest) - 1].sum() < 200 <= counted.sum() == sample.tokens


def test_lots_never_change_since_stored_fits_hold_them():
    assert lot("Once upon a time") == -1966115221108872540


def test_a_split_loses_no_document_and_unseen_skips_the_drawn_ones(tokenizer):
    first, rest = draw(TEXTS, tokenizer, CONTEXT, 10**6).split(100)
    assert 100 <= first.tokens < 100 + CONTEXT
    assert sorted(map(lot, unseen(TEXTS, first.lots))) == rest.lots.tolist()


def test_memory_does_not_grow_with_the_text(tokenizer):
    def peak(count):
        tracemalloc.start()
        draw((f"{TEXTS[0]} {number}" for number in range(count)), tokenizer, CONTEXT, 200)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert 1.5 * peak(500) > peak(10_000)


def test_packing_keeps_each_document_whole_and_wastes_little():
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 100, size) for size in rng.integers(2, 65, 500)]
    rows, starts = pack(documents, 64)
    for document, start in zip(documents, starts, strict=True):
        row, column = divmod(start, 64)
        assert_array_equal(rows.tokens[row, column : column + len(document)], document)
        assert_array_equal(rows.positions[row, column : column + len(document)], range(len(document)))
    tokens = sum(map(len, documents))
    assert (rows.counted.sum(), rows.followed.sum()) == (tokens - 500, tokens - 1000)
    assert tokens > 0.9 * rows.tokens.size
