"""SmolLM2, Pythia and GPT-2: the memory to load them, their forward pass against transformers, and fitting them.

The models download on the first run. The fit reads tinystories/train.jsonl.gz in JAXBIL_DATA_DIR, or `--text`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from measure import hardware, in_turns, on_gpu, peak_bytes, reduced, seconds, target, torch_device

import jaxbil
from jaxbil.language.model.transformer import Transformer
from jaxbil.language.passes import ForwardPass, checked_context
from jaxbil.language.quadratic.fitting import fit_layers, usual_tokens
from jaxbil.language.text.documents import draw
from jaxbil.language.text.files import documents
from jaxbil.storage.download import data_folder
from jaxbil.storage.source import Source

MODELS = ("HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "openai-community/gpt2")
BATCHES = [(1, 128), (2, 512)]  # rows and tokens a row
GPU_BATCHES = [(1, 128), (8, 512)]
# Fewer than a fit usually reads. Its fixed costs, such as solving, therefore weigh more here than in use.
FIT_TOKENS = 16_384


def memory(repo: str) -> None:
    """Above a process that has imported the loader, which is no cost of the model."""
    source = Source.of(repo)
    source.require("config.json")
    file = source.require("model.safetensors")
    start = "import sys, jax, jaxbil; load = jaxbil.load_transformer; jax.devices()"
    loaded = f"{start}; jax.block_until_ready(load(sys.argv[1]).weights())"
    extra = peak_bytes(["-c", loaded, str(file.parent)])[0] - peak_bytes(["-c", start])[0]
    size = file.stat().st_size
    label = f"{Path(repo).name}: peak to load {size / 1e9:.2f} GB"
    target(label, f"{extra / size:.2f}x", "under 1.5x", extra < 1.5 * size)


def forward(repo: str, rounds: int) -> None:
    """Both compute in float32. transformers widens its weights beforehand, and uses its fused attention."""
    lm = jaxbil.load_transformer(repo)
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32).to(torch_device())
    for shape in GPU_BATCHES if on_gpu() else BATCHES:
        race(Path(repo).name, lm, model, np.random.default_rng(0).integers(0, lm.config.n_vocab, shape), rounds)


def quick() -> None:
    """Random weights in the three models' shapes and stored precisions, which need no download."""
    smollm2 = transformers.LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    pythia = transformers.GPTNeoXConfig(
        vocab_size=50_304, hidden_size=512, intermediate_size=2048, num_hidden_layers=6, num_attention_heads=8
    )
    likes = [(smollm2, torch.bfloat16), (pythia, torch.float16), (transformers.GPT2Config(), torch.float32)]
    shape = GPU_BATCHES[-1] if on_gpu() else BATCHES[0]
    reduced("three rounds, with random weights")
    for repo, (config, stored) in zip(MODELS, likes, strict=True):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for weight in model.parameters():  # not `model.to`, which would round the rotary frequencies too
            weight.data = weight.data.to(stored)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            lm = jaxbil.load_transformer(folder)
            tokens = np.random.default_rng(0).integers(0, config.vocab_size, shape)
            race(Path(repo).name, lm, model.float().to(torch_device()), tokens, rounds=3)


def race(name: str, lm: Transformer, model: torch.nn.Module, tokens: np.ndarray, rounds: int) -> None:
    on_device = torch.as_tensor(tokens, device=torch_device())

    @torch.inference_mode()
    def baseline() -> torch.Tensor:
        return model(on_device, use_cache=False).logits

    first_call = seconds(lambda: lm(tokens))
    expected = baseline().cpu().numpy()
    difference = np.abs(np.asarray(lm(tokens)) - expected).max() / np.abs(expected).max()
    times = in_turns({"jaxbil": lambda: lm(tokens), "transformers": baseline}, rounds)
    ours, theirs = (statistics.median(took) for took in times.values())
    size = f"{tokens.shape[0]} x {tokens.shape[1]} tokens"
    print(f"{size}: transformers {theirs * 1e3:.0f} ms, jaxbil {ours * 1e3:.0f} ms, its first call {first_call:.1f} s")
    print(f"  The logits differ by at most {difference:.1e} of the largest")
    target(f"{name}: speed-up of {size}", f"{theirs / ours:.2f}x", "1x", ours <= theirs)


def fit(repo: str, text: Path, tokens: int) -> None:
    """The forward pass is compiled beforehand, and reads the same packed batches. The fit includes its compiling."""
    lm = jaxbil.load_transformer(repo)
    forward_pass = ForwardPass(lm)
    tokens = tokens or usual_tokens(forward_pass.parts.block(0).mlp)
    sample = draw(documents(text), lm.tokenizer, checked_context(lm, None), tokens)
    batches = list(forward_pass.batches(sample.rows()))

    def passes(count: int) -> None:
        for batch in batches[:count]:
            jax.block_until_ready(forward_pass.embed(batch).logits())

    passes(1)
    plain = seconds(lambda: passes(len(batches)))
    fitting = seconds(lambda: fit_layers(lm, range(lm.config.n_layer), sample, progress=False))
    print(f"{sample.tokens:,} tokens: the forward pass {plain:.1f} s, fitting all layers {fitting:.1f} s")
    label = f"{Path(repo).name}: fit against forward, {sample.tokens // 1000}k tokens"
    target(label, f"{fitting / plain:.2f}x", "3x or less", fitting <= 3 * plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="REPO")
    parser.add_argument("--only", choices=["memory", "forward", "fit"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--text", type=Path, default=data_folder("tinystories") / "train.jsonl.gz")
    parser.add_argument("--tokens", type=int, default=FIT_TOKENS, help="for the fit; 0 for as many as it usually reads")
    parser.add_argument("--quick", action="store_true", help="one forward pass of each, with random weights")
    options = parser.parse_args()
    if not options.quick and options.only in (None, "fit") and not options.text.exists():
        parser.error(f"{options.text} does not exist. Set JAXBIL_DATA_DIR, or give --text.")
    transformers.logging.disable_progress_bar()
    print(hardware())
    if options.quick:
        quick()
        return
    for repo in options.models:
        print(f"\n{repo}")
        if options.only in (None, "memory"):
            memory(repo)
        if options.only in (None, "forward"):
            forward(repo, options.rounds)
        if options.only in (None, "fit"):
            fit(repo, options.text, options.tokens)


if __name__ == "__main__":
    main()
