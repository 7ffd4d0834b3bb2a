"""Attribution: two slots against plain PyTorch, one slot against TransformerLens, the README's command, and memory.

SmolLM2-135M and GPT-2 download on the first run, except with `--quick`. Each race first checks that both sides find
the same numbers.
"""

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from measure import hardware, in_turns, peak_bytes, reduced, seconds, target, torch_device

import jaxbil

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
FEELING = " happy - sad"
THINGS = ("movie", "food", "game", "party", "book", "trip", "show", "meal")
QUALITIES = (("good", "bad"), ("nice", "awful"), ("fun", "boring"), ("great", "poor"))
PLACES = ("store", "park", "school", "beach", "office", "garden", "station", "market")
GIFTS = ("drink", "book", "ring", "ball")
PATCHED = 12
QUICK_LAYERS = 6


def negations(endings: tuple[str, ...] = ("I",)) -> list[str]:
    cases = itertools.product(endings, THINGS, QUALITIES)
    return [f"The {thing} was {{very|not}} {{{good}|{bad}}}, so {who} felt" for who, thing, (good, bad) in cases]


def in_model_order(units: pd.DataFrame, column: str) -> np.ndarray:
    """By layer: its heads, and then its neurons."""
    return units[units["kind"].isin(["head", "neuron"])].sort_values(["layer", "kind", "index"])[column].to_numpy()


def plain_shares(model: torch.nn.Module, tokens: torch.Tensor, answer: list[int]) -> np.ndarray:
    """The method as it is defined, for tokens [4, templates, length] and a Llama with frozen weights.

    All templates are one batch, what each unit creates is computed once, and only the answer's logits are.
    """
    body = model.model
    signs = torch.tensor([1.0, -1, -1, 1], device=tokens.device)[:, None, None, None]
    x = body.embed_tokens(tokens)
    cos, sin = body.rotary_emb(x, torch.arange(tokens.shape[-1], device=tokens.device)[None])

    def joint(z: torch.Tensor) -> torch.Tensor:
        return (signs * z).mean(0)

    def heads(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        attention, normed = layer.self_attn, layer.input_layernorm(x).flatten(0, 1)
        sides = (attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (side(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for side in sides)
        query, key = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(query, key, cos, sin)
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(*x.shape[:3], -1)

    def neurons(layer: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        normed = layer.post_attention_layernorm(x)
        return layer.mlp.act_fn(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed)

    steps = []
    with torch.no_grad():
        for layer in body.layers:
            kinds = ((heads, layer.self_attn.o_proj, layer.self_attn.head_dim), (neurons, layer.mlp.down_proj, 1))
            for units, output, width in kinds:
                rest = x - signs * joint(x)
                steps.append((layer, units, output, width, rest, joint(units(layer, rest))))
                x = x + output(units(layer, x))
    direction = model.lm_head.weight[answer[0]] - model.lm_head.weight[answer[1]]
    effect = 4 * (joint(body.norm(x))[:, -1] @ direction).sum()

    total = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(4), strict=True):
        carried, rs = torch.zeros_like(x[0]), []
        for layer, units, output, width, rest, created in steps:
            rs.append(torch.full((created.shape[-1] // width,), (node + 1) / 2, device=x.device, requires_grad=True))
            carried = carried + output(
                joint(units(layer, rest + signs * carried)) - rs[-1].repeat_interleave(width) * created
            )
        left = 4 * (joint(body.norm(x + signs * (carried - joint(x))))[:, -1] @ direction).sum()
        total = total - weight / 2 * torch.cat(torch.autograd.grad(left, rs))
    return (total / effect).cpu().numpy()


def race(
    label: str, ours: Callable[[], np.ndarray], theirs: Callable[[], np.ndarray], goal: float | None, rounds: int
) -> None:
    first_call = seconds(ours)
    if (difference := np.abs(ours() - theirs()).max()) > 1e-3:
        sys.exit(f"{label}: the two sides' shares differ by {difference:.1e}.")
    mine, other = map(statistics.median, in_turns({"jaxbil": ours, "baseline": theirs}, rounds).values())
    print(f"Baseline {other:.2f} s, jaxbil {mine:.2f} s, its first call {first_call:.1f} s; {difference:.0e} apart")
    target(label, f"{other / mine:.2f}x", goal and f"{goal:g}x", other / mine >= (goal or 0))


def two_slots(rounds: int, source: str = SMOLLM2, counts: tuple[int, ...] = (32, 1)) -> None:
    lm = jaxbil.load_transformer(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = model.requires_grad_(False).to(torch_device())
    for count in counts:
        goal = 2.5 if count > 1 else None
        cases = list(itertools.product(THINGS, QUALITIES))[:count]
        prompts = [
            [f"The {thing} was {adverb} {words[which]}, so I felt" for thing, words in cases]
            for which in range(2)
            for adverb in ("very", "not")
        ]
        tokens = torch.tensor([lm.tokenizer(some)["input_ids"] for some in prompts], device=torch_device())

        def ours(count: int = count) -> np.ndarray:
            return in_model_order(jaxbil.attribute(lm, negations()[:count], FEELING, held_out=0).units, "share")

        def theirs(tokens: torch.Tensor = tokens) -> np.ndarray:
            return plain_shares(model, tokens, lm.tokenizer(" happy sad")["input_ids"])

        race(f"Two slots, {count} of SmolLM2's templates: against PyTorch", ours, theirs, goal, rounds)


def quick(folder: str) -> None:
    """Two slots in a few layers of SmolLM2's shape, with random weights and a token for each word."""
    reduced(f"one round, on {QUICK_LAYERS} layers with random weights")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>"], show_progress=False)
    tokenizer.train_from_iterator([*negations(), FEELING], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=QUICK_LAYERS, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    logging.getLogger("jaxbil").setLevel(logging.ERROR)  # it warns that a random model's effect means little
    two_slots(1, folder, counts=(32,))


def lens_shares(
    model: torch.nn.Module, first: torch.Tensor, second: torch.Tensor, answer: list[int], patches: int
) -> np.ndarray:
    """Attribution patching of all heads and neurons in one batch, and then real patches of the leaders.

    The weights are frozen, only the last token gets logits, and a patch runs the whole model once.
    """
    names = [
        f"blocks.{layer}.{point}" for layer in range(model.cfg.n_layers) for point in ("attn.hook_z", "mlp.hook_post")
    ]
    sources: dict[str, torch.Tensor] = {}
    seen: dict[str, torch.Tensor] = {}

    def score(tokens: torch.Tensor, hooks: list) -> torch.Tensor:
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks, logits_to_keep=1)[:, -1]
        return (logits[:, answer[0]] - logits[:, answer[1]]).sum()

    def keeping(store: dict[str, torch.Tensor]) -> list:
        def keep(name: str) -> Callable[..., torch.Tensor]:
            return lambda value, hook: store.setdefault(name, value.requires_grad_(torch.is_grad_enabled()))

        return [(name, keep(name)) for name in names]

    with torch.no_grad():
        end = score(second, keeping(sources))
    start = score(first, keeping(seen))
    gradients = torch.autograd.grad(start, [seen[name] for name in names])
    with torch.no_grad():
        products = [gradient * (sources[name] - seen[name]) for name, gradient in zip(names, gradients, strict=True)]
        by_name = [product.sum((0, 1)).reshape(product.shape[2], -1).sum(1) for product in products]
        shares = torch.cat(by_name) / (end - start)
        units = [(name, index) for name, values in zip(names, by_name, strict=True) for index in range(len(values))]
        for unit in shares.abs().topk(patches).indices:
            name, index = units[unit]

            def patch(value: torch.Tensor, hook: object, name: str = name, index: int = index) -> torch.Tensor:
                value[:, :, index] = sources[name][:, :, index]
                return value

            shares[unit] = (score(first, [(name, patch)]) - start) / (end - start)
    return shares.cpu().numpy()


def one_slot(rounds: int) -> None:
    from transformer_lens import TransformerBridge  # here, so that the other parts run without it

    lm = jaxbil.load_transformer(GPT2)
    model = TransformerBridge.boot_transformers(GPT2, device=torch_device(), dtype=torch.float32)
    model.eval().requires_grad_(False)
    every = [f"When Mary and John went to the {place}, NAME gave a {gift} to" for place in PLACES for gift in GIFTS]
    for count, patches in itertools.product((32, 1), (0, PATCHED)):
        texts = every[:count]
        first, second = (
            torch.tensor(
                lm.tokenizer([text.replace("NAME", name) for text in texts])["input_ids"], device=torch_device()
            )
            for name in ("Mary", "John")
        )
        templates = [text.replace("NAME", "{Mary|John}") for text in texts]

        def ours(templates: list[str] = templates, patches: int = patches) -> np.ndarray:
            units = jaxbil.attribute(lm, templates, " Mary - John", held_out=0, leading=patches).units
            leaders = units["estimate"].abs().rank(ascending=False) <= patches  # jaxbil patches a few more
            return in_model_order(units.assign(share=units["share"].where(leaders, units["estimate"])), "share")

        def theirs(first: torch.Tensor = first, second: torch.Tensor = second, patches: int = patches) -> np.ndarray:
            return lens_shares(model, first, second, lm.tokenizer(" Mary John")["input_ids"], patches)

        race(f"One slot, {count} of GPT-2's pairs, {patches} patches: against TransformerLens", ours, theirs, 1, rounds)


def attribute_command(folder: str, *arguments: str) -> list[str]:
    return [
        "-m",
        "jaxbil",
        "attribute",
        SMOLLM2,
        *arguments,
        "--answer",
        FEELING,
        "--out",
        tempfile.mkdtemp(dir=folder),
    ]


def command(folder: str) -> None:
    """From the start of Python to the finished page. The model is on disk."""
    environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as the command sets it for its own cache
    for label, goal in (("nothing compiled", "under 30 s"), ("a second time", None)):
        arguments = [sys.executable, *attribute_command(folder, negations()[0])]
        took = seconds(lambda: subprocess.run(arguments, env=environment, check=True, capture_output=True))  # noqa: B023
        target(f"The README's command, {label}", f"{took:.1f} s", goal, took < 30)


def memory(folder: str) -> None:
    """Of the whole command, with its check and its page."""
    peaks = []
    for endings in (("I",), ("I", "we", "he", "she", "they", "you", "everyone", "Tom", "Mary", "John")):
        file = Path(folder, f"{len(endings)}.txt")
        file.write_text("\n".join(negations(endings)))
        peaks.append(peak_bytes(attribute_command(folder, "--prompts", str(file), "--held-out", "8"))[0])
    print(f"32 templates take {peaks[0] / 1e9:.2f} GB, and 320 take {peaks[1] / 1e9:.2f} GB")
    target(
        "Peak memory with ten times the templates",
        f"{peaks[1] / peaks[0]:.2f}x",
        "under 1.1x",
        peaks[1] < 1.1 * peaks[0],
    )

    tokenizer = jaxbil.load_transformer(SMOLLM2).tokenizer
    filler = tokenizer.decode(
        tokenizer(" We went home, and then we talked about it for a while." * 50)["input_ids"][:502]
    )
    slots = "The movie was {very|not} {good|bad}."
    for where, template in (("last", f"{filler} {slots} So I felt"), ("first", f"{slots}{filler} So I felt")):
        assert len(tokenizer(template.replace("{very|not} {good|bad}", "very good"))["input_ids"]) in (511, 512)
        peak, _ = peak_bytes(attribute_command(folder, template))
        target(f"Peak memory for 512 tokens, with the slots {where}", f"{peak / 1e9:.2f} GB", "under 4 GB", peak < 4e9)


def main() -> None:
    parts = ("two-slots", "one-slot", "command", "memory")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="two slots, on a small model with random weights")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        if options.quick:
            quick(folder)
            return
        jobs = ((two_slots, options.rounds), (one_slot, options.rounds), (command, folder), (memory, folder))
        for name, (job, argument) in zip(parts, jobs, strict=True):
            if name in options.only:
                job(argument)


if __name__ == "__main__":
    main()
