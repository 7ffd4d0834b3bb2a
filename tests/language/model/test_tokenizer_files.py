"""What a tokenizer's files say, beside its vocabulary."""

import json

import pytest
from families import altered
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from jaxbil import CheckpointError, InputError, export_model, load_transformer, save_model
from jaxbil.language.text.tokens import encoded

pytestmark = pytest.mark.both_stacks

BOS, EOS, A, B, SPACE = 0, 1, 2, 3, 4
NAMES = {"bos_token": "<begin of: text>", "eos_token": "</s>"}


def letters(template=None, space="▁", merges=(), extra=(), **options):
    names = [*NAMES.values(), "a", "b", space, *map("".join, merges), *extra]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, list(merges), **options))
    if template:
        special = [{"id": key, "ids": [index], "tokens": [names[index]]} for index, key in enumerate(["bos", "eos"])]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    return tokenizer


def model_with(tokenizer, folder, **config):
    tokenizer.save(str(altered("llama", folder) / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({**NAMES, **config}))
    return load_transformer(folder)


@pytest.mark.parametrize(
    ("template", "config", "expected"),
    [
        (None, {"add_bos_token": True}, [BOS, A, B]),
        (None, {"add_bos_token": True, "add_eos_token": True}, [BOS, A, B, EOS]),
        ("$A eos", {"add_bos_token": True}, [BOS, A, B, EOS]),
        ("bos $A", {"add_bos_token": True, "add_eos_token": False}, [BOS, A, B]),
        ("bos $A", {"add_eos_token": True}, [BOS, A, B, EOS]),
        ("bos $A eos", {"add_bos_token": False, "tokenizer_class": "GemmaTokenizer"}, [A, B, EOS]),
        ("bos $A eos", {"add_bos_token": False, "add_eos_token": False, "tokenizer_class": "LlamaTokenizer"}, [A, B]),
        ("bos $A", {"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, [BOS, A, B]),
        ("bos $A", {"add_bos_token": False, "tokenizer_class": "Qwen2Tokenizer"}, [BOS, A, B]),
        ("bos $A", {"add_bos_token": None}, [BOS, A, B]),
    ],
)
def test_the_config_says_what_frames_a_text_also_after_an_export(tmp_path, template, config, expected):
    lm = model_with(letters(template), tmp_path / "source", **config)
    exported = export_model(lm, tmp_path / "exported").parent
    for model in (lm, load_transformer(exported)):
        assert list(encoded(["ab"], model.tokenizer)) == [(expected, [int(token < A) for token in expected])]
    assert Tokenizer.from_file(str(exported / "tokenizer.json")).encode("ab").ids == expected


def test_a_converted_model_keeps_its_bos(tmp_path):
    save_model(model_with(letters(), tmp_path / "source", add_bos_token=True), tmp_path / "converted")
    assert load_transformer(tmp_path / "converted").tokenizer("a")["input_ids"] == [BOS, A]


def test_a_bos_without_a_name_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="sets add_bos_token, but has no bos_token"):
        model_with(letters(), tmp_path, add_bos_token=True, bos_token=None).tokenizer("a")


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        (pre_tokenizers.ByteLevel(add_prefix_space=False), True),
        (pre_tokenizers.ByteLevel(add_prefix_space=True), False),
        (pre_tokenizers.Metaspace(prepend_scheme="never"), True),
        (pre_tokenizers.Metaspace(prepend_scheme="first"), False),
        (None, False),
    ],
)
def test_the_config_says_whether_a_space_comes_first(tmp_path, step, wanted):
    tokenizer = letters(space="Ġ" if isinstance(step, pre_tokenizers.ByteLevel) else "▁")
    tokenizer.pre_tokenizer = step
    if step is None:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    lm = model_with(tokenizer, tmp_path / "source", add_prefix_space=wanted, tokenizer_class="LlamaTokenizer")
    for model in (lm, load_transformer(export_model(lm, tmp_path / "exported").parent)):
        assert model.tokenizer("a b")["input_ids"] == [SPACE] * wanted + [A, SPACE, B]


def test_what_training_left_switched_on_is_off(tmp_path):
    tokenizer = letters(merges=[("a", "b")], dropout=1.0)
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(direction="left", length=9, pad_id=EOS, pad_token="</s>")
    assert model_with(tokenizer, tmp_path).tokenizer(["ababab", "a"])["input_ids"] == [[5, 5, 5], [A]]


def test_tokens_that_the_model_has_no_row_for(tmp_path):
    full = letters(extra=[f"x{index}" for index in range(15)])
    lm = model_with(full, tmp_path, pad_token="<pad>")
    assert lm.tokenizer(["ab", "a"], padding=True)["input_ids"] == [[A, B], [A, EOS]]
    with pytest.raises(CheckpointError, match="up to 20, but the model embeds only 20"):
        model_with(full, tmp_path, bos_token="<new>", add_bos_token=True).tokenizer("a")
    with pytest.raises(CheckpointError, match="up to 20, but the model embeds only 20"):
        model_with(letters(extra=[f"x{index}" for index in range(16)]), tmp_path).tokenizer("a")


def test_a_named_tokenizer_is_not_passed_over(tmp_path):
    model_with(letters(), tmp_path)
    with pytest.raises(InputError, match="tokenizer.json of its own"):
        load_transformer(tmp_path, tokenizer="gpt2")
