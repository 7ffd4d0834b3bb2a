"""Characters that are split among tokens: their parts' names, and passages that read as written."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tokenizers
from families import altered
from helpers import open_alone
from planted import make_sae
from playwright.sync_api import expect
from transformers import PreTrainedTokenizerFast

import jaxbil
from jaxbil.language import words
from jaxbil.language.circuits.pages.notebook import as_html
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.tally import BEFORE
from jaxbil.language.text.characters import around, as_written
from jaxbil.language.text.tokens import spellings

SENTENCES = [
    "Поезд ушёл рано.",
    "Кошка спит на окне.",
    "今天下雨了。",
    "猫在窗台上睡觉。",
    "Mira didn\u2019t find her map.",
    "“It\u2019s late,” said Zoë.",
]
TEXT = " ".join([*SENTENCES, "🙂 \ufffd <0xE2> a"])


def byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], vocab_size=275, show_progress=False)  # its merges cut across characters
    return backend._tokenizer


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aeit今"]
    model = tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


@pytest.fixture(params=[byte_level, byte_fallback], scope="module")
def tokenizer(request):
    return PreTrainedTokenizerFast(tokenizer_object=request.param())


def test_every_token_has_a_name_of_its_own_by_which_it_can_be_asked_for(tokenizer):
    names = spellings(tokenizer, range(len(tokenizer)))
    partial = {name: token for token, name in enumerate(names) if "<0x" in name}
    assert "\ufffd" not in "".join(names)
    assert len(partial) == sum("\ufffd" in tokenizer.decode([token]) for token in range(len(tokenizer))) >= 128
    assert {name: words._token(tokenizer, name) for name in partial} == partial
    assert "".join(spellings(tokenizer, tokenizer("🙂")["input_ids"])) == "<0xF0><0x9F><0x99><0x82>"


def test_every_window_reads_as_written_and_marks_all_that_its_token_has_a_part_in(tokenizer):
    found = tokenizer(TEXT, return_offsets_mapping=True)
    names = spellings(tokenizer, found["input_ids"])
    assert "".join(as_written(names, [0] * len(names))) == TEXT
    for place, (start, end) in enumerate(found["offset_mapping"]):
        before, marked, after = around(names[max(place - 7, 0) : place + 5], min(place, 7))
        assert marked == TEXT[start:end]
        assert TEXT[:start].endswith(before) and TEXT[end:].startswith(after)


def test_bytes_that_make_no_character_are_named_unless_an_edge_may_have_cut_them():
    assert around(["<0x99>", "a", "<0xFF>", "b", "<0xE2>"], 1) == ("", "a", "<0xFF>b")
    assert around(["a", "<0xE2>", "<0x80>"], 2) == ("a", "<0x80>", "")


def test_a_notebook_shows_the_prompt_whole_and_its_tokens_by_name():
    tokens = pd.DataFrame({"token": ["Zo", "<0xC3>", "<0xAB>"], "activation": [0, 1, 2], "pair_1": 0, "affine": 0})
    html = as_html("", np.ones(1), tokens, pd.DataFrame(columns=["position"]))
    assert '0.80)">ë</span>' in html
    assert ">&lt;0xC3&gt;</td>" in html


@pytest.fixture(scope="module")
def gpt2_tokens(tmp_path_factory):
    """A tiny model with GPT-2's tokenizer, and a text."""
    import huggingface_hub

    folder = altered("gpt2", tmp_path_factory.mktemp("split") / "lm", vocab_size=50257, n_positions=256)
    shutil.copy(huggingface_hub.try_to_load_from_cache("openai-community/gpt2", "tokenizer.json"), folder)
    rng = np.random.default_rng(0)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in weights:
        if rows := {"wte": 50257, "lm_head": 50257, "wpe": 256}.get(name.split(".")[-2]):
            weights[name] = rng.standard_normal((rows, 12), np.float32) / (10 if rows == 256 else 1)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    texts = [" ".join(rng.choice(SENTENCES, 4)) for _ in range(80)]
    (folder.parent / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder, folder.parent / "text.jsonl", texts


def passages_on(page, selector):
    """Each one's text without its numbers, and its marked text."""
    return page.locator(selector).evaluate_all(
        """lines => lines.map(line => [
            [...line.childNodes].filter(part => !part.matches?.("b, span")).map(part => part.textContent).join(""),
            [...line.querySelectorAll("mark")].map(mark => mark.textContent).join(""),
        ])"""
    )


def assert_read_as_written(passages, texts):
    for passage, marked in passages:
        assert marked and any(passage.strip() in text for text in texts), passage
    for script in ("[\u0430-\u044f]", "[\u4e00-\u9fff]", "[\u2019“”]"):
        assert pd.Series([passage for passage, _ in passages]).str.contains(script).any()


@pytest.mark.browser
@pytest.mark.real_models
@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["features", "tokens"])
def test_a_circuits_page_on_gpt2s_tokens_reads_as_written(gpt2_tokens, browser, tmp_path, outputs):
    model, text, texts = gpt2_tokens
    rows = np.random.default_rng(0).standard_normal((8, 12))
    jaxbil.save_model(make_sae(rows, rows, "mlp-out"), tmp_path / "sae")
    chosen = {"sae_out": tmp_path / "sae"} if outputs == "features" else {"tokens": [" not", "<0x99>"]}
    config = jaxbil.CircuitsConfig(model=model, layer=0, dataset=text, ranks=2, ablations=0, **chosen)
    run = jaxbil.run_experiment(config, tmp_path / "run")
    page, trouble = open_alone(browser, run, tmp_path)

    passages = []
    for feature in run.tables["features"]["feature"]:
        page.goto(f"{page.url.partition('#')[0]}#out-{feature}")
        if outputs == "features":
            expect(page.locator("#features [aria-current] a")).to_have_text(str(feature))
        else:
            expect(page.locator(".card:target")).to_have_id(f"out-{feature}")
        passages += passages_on(page, "p.context")
        assert "\ufffd" not in page.text_content("body")
    assert_read_as_written(passages, texts)
    table = (run.path / "features.csv").read_text()
    assert "<0x" in table and "\ufffd" not in table

    if outputs == "features":  # a search finds a character although no token is the whole of it
        analysis = run.record(CircuitAnalysis)
        windows = analysis.words[analysis.contexts_out.tokens[:, 0]].tolist()
        character = next(around(window, BEFORE)[1].strip() for window in windows if "<0x" in window[BEFORE])
        page.fill("#search", character)
        expect(page.locator("#features mark").first).to_have_text(character)
        page.fill("#search", "0x")
        expect(page.locator("#features mark").first).to_contain_text("<0x")
        page.fill("#search", "x")
        expect(page.locator("#features mark", has_text="<0x")).to_have_count(0)
    assert trouble == []


@pytest.mark.browser
@pytest.mark.real_models
@pytest.mark.slow
def test_an_attribution_page_on_gpt2s_tokens_reads_as_written(gpt2_tokens, browser, tmp_path):
    model, text, texts = gpt2_tokens
    config = jaxbil.AttributionConfig(model=model, templates="Mira {猫|dog} didn\u2019t", answer=" not", text=text)
    page, trouble = open_alone(browser, jaxbil.run_experiment(config, tmp_path / "run"), tmp_path)
    assert_read_as_written(passages_on(page, "p.context"), texts)
    assert "\ufffd" not in page.text_content("body")
    assert trouble == []
