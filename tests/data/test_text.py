import gzip

import pytest
from planted import planted, stories

from jaxbil import DataError
from jaxbil.data.text import documents
from jaxbil.data.tokens import batches

DOCUMENTS = ["One, café.", "Two\u2028halves"]
LINES = "\n".join(DOCUMENTS)
JSON = '{"id": 1, "text": "One, caf\\u00e9."}\n\n"Two\u2028halves"\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES.encode()),
        ("a.TXT", ("\n \n" + LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", LINES.encode("utf-16")),
        ("a.txt", "\n<|endoftext|>\n".join([*DOCUMENTS, ""]).encode()),
        ("a.jsonl", JSON.encode()),
        ("a.jsonl.gz", gzip.compress(JSON.encode())),
    ],
    ids=range(6),
)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "._a.txt").write_bytes(b"\0")
    assert list(documents(tmp_path / name)) == list(documents(tmp_path)) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
        ("a.jsonl", b'"fine"\n{"story": "x"}', "line 2.*Its keys are: story"),
        ("a.jsonl", b'{"text": "cut', "line 1, is not JSON"),
        ("a.jsonl.gz", gzip.compress(JSON.encode())[:-9], "truncated"),
        ("a.pdf", b"", "no .txt or .jsonl"),
    ],
    ids=range(5),
)
def test_bad_text_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(documents(tmp_path / name))


def test_batches_count_every_token_once_but_bos_and_padding(tmp_path):
    tokenizer, texts = planted(tmp_path)[0].tokenizer, [*stories(), "a " * 50, *stories(9)]
    every = list(batches(texts, tokenizer, 40, 100))
    assert [t for b in every for t in b.tokens[b.counted]] == [
        t for text in texts for t in tokenizer(text)["input_ids"][1:40]
    ]
    assert {b.tokens.shape for b in every} == {(6, 16), (3, 32), (2, 40)}
    resumed = batches(texts, tokenizer, 40, 100, skip=every[3].first_document)
    assert [b.tokens.tolist() for b in resumed] == [b.tokens.tolist() for b in every[3:]]
