"""Write the missing ones of tests/fixtures/families, with transformers on PyTorch as the oracle.

    pip install torch==2.13.0 && python scripts/make_family_fixtures.py

tiny/NAME is a checkpoint whose every parameter is random. Its config.json is spelled as published models spell theirs,
and resaved.json as transformers 5 writes it. expected.npz has tokens, their logits, and every hook point.
real/NAME.npz has a sample of the same for a published model. defaults.json has each family's default config.
"""

import copy
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

TESTS = Path(__file__).parents[1] / "tests"
FIXTURES = TESTS / "fixtures" / "families"

# No value is a default, and each is extreme enough to move the logits of a text of ten tokens.
SIZES = {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
STACK = {**SIZES, "num_hidden_layers": 2, "intermediate_size": 10, "max_position_embeddings": 300}
DECODER = {
    **STACK,
    "hidden_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 0.05,
    "rope_theta": 50.0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 48,  # one wave keeps its speed, one is slowed in part, and two fully
}
GEMMA = {**DECODER, "sliding_window": 3, "query_pre_attn_scalar": 5, "final_logit_softcapping": 4.0}
GEMMA3 = {
    **GEMMA,
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 7.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
}
VISION = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
GPT2 = {**SIZES, "model_type": "gpt2", "n_layer": 2, "n_embd": 12, "n_head": 3, "n_positions": 16}
NEOX = {**STACK, "model_type": "gpt_neox", "hidden_size": 16, "num_attention_heads": 2, "layer_norm_eps": 0.05}

TEXT = (
    "The ferry left at six, and by seven the island was a grey line behind us. Mira counted the gulls (there were 14) "
    "and wrote the number down.\n\n“It's not a bad day for a crossing,” said the cook, who did not like the sea. "
) * 3
PROMPT = "The capital of France is"


def as_published_gpt2(folder: Path) -> None:
    """The body alone, without its prefix, and with each layer's causal mask."""
    weights = {name.removeprefix("transformer."): w for name, w in load_file(folder / "model.safetensors").items()}
    weights.update({f"h.{layer}.attn.bias": torch.ones(1, 1, 16, 16).tril() for layer in range(2)})
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def as_pythia_step(folder: Path) -> None:
    """A pickle with the buffers that transformers 4 stored."""
    weights = load_file(folder / "model.safetensors")
    for layer in range(2):
        weights[f"gpt_neox.layers.{layer}.attention.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
        weights[f"gpt_neox.layers.{layer}.attention.masked_bias"] = torch.tensor(-1e9)
        weights[f"gpt_neox.layers.{layer}.attention.rotary_emb.inv_freq"] = torch.tensor([1, 30**-0.5]).half()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@dataclasses.dataclass
class Case:
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"
    rewrite: Callable[[Path], None] = lambda folder: None


CASES = {
    "llama": Case(
        {**DECODER, "model_type": "llama", "rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}
    ),
    "llama-tied-bfloat16-sharded": Case(
        {**STACK, "model_type": "llama", "hidden_size": 12, "num_attention_heads": 3, "tie_word_embeddings": True},
        torch.bfloat16,
        shard_size="2KB",
    ),
    "mistral": Case({**DECODER, "model_type": "mistral", "sliding_window": 4, "hidden_act": "relu"}),
    "qwen2": Case(
        {
            **DECODER,
            "model_type": "qwen2",
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "use_sliding_window": True,
            "sliding_window": 3,
            "max_window_layers": 1,
        }
    ),
    "qwen3": Case(
        {
            **DECODER,
            "model_type": "qwen3",
            "attention_bias": True,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "sliding_window": 3,
            "max_window_layers": 1,
        },
        torch.bfloat16,
    ),
    "gemma2": Case({**GEMMA, "model_type": "gemma2", "attn_logit_softcapping": 2.0, "attention_bias": True}),
    "gemma3": Case({**GEMMA3, "tie_word_embeddings": False}),
    "gemma3-multimodal": Case(
        {
            "model_type": "gemma3",
            "text_config": {**GEMMA3, "final_logit_softcapping": None},
            "vision_config": {**VISION, "image_size": 2, "patch_size": 1},
            "mm_tokens_per_image": 4,
        }
    ),
    "gpt2": Case({**GPT2, "layer_norm_epsilon": 0.05}, rewrite=as_published_gpt2),
    "gpt2-untied-rescaled": Case(
        {
            **GPT2,
            "n_inner": 10,
            "activation_function": "gelu",
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        }
    ),
    "neox-parallel-float16-pickled": Case(
        {**NEOX, "rotary_pct": 0.5, "rotary_emb_base": 30}, torch.float16, rewrite=as_pythia_step
    ),
    "neox-sequential": Case(
        {
            **NEOX,
            "rotary_pct": 1.0,
            "use_parallel_residual": False,
            "attention_bias": False,
            "hidden_act": "gelu_fast",
            "tie_word_embeddings": True,
        }
    ),
}


def load(place: Path | str, **options: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(place, output_loading_info=True, **options)
    assert not report["missing_keys"], report
    return model


def child(module: nn.Module, *names: str) -> Any:
    """The first of these that the module has, or None."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def without_gain(norm: nn.Module) -> nn.Module:
    bare = copy.deepcopy(norm)
    for name, parameter in bare.named_parameters():
        parameter.data.fill_(name == "weight" and "Gemma" not in type(norm).__name__)
    return bare


def watch(block: Any, layer: int, seen: dict[str, np.ndarray]) -> None:
    """Have the block write its hook points into `seen` whenever it runs."""

    def record(point: str, module: nn.Module | None, value: Callable[[Any, Any], torch.Tensor]) -> None:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            seen[f"{point}.{layer}"] = value(inputs[0] if inputs else None, output).numpy().copy()

        if module is not None:
            module.register_forward_hook(hook)

    def given(x: torch.Tensor, output: Any) -> torch.Tensor:
        return x

    def returned(x: Any, output: Any) -> torch.Tensor:
        return output[0] if isinstance(output, tuple) else output

    is_gemma = hasattr(block, "post_feedforward_layernorm")
    attention = block.post_attention_layernorm if is_gemma else child(block, "self_attn", "attention", "attn")
    norm = child(block, "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")
    bare_norm = without_gain(norm)
    record("resid-pre", block, given)
    record("attn-out", attention, returned)
    record("resid-mid", None if getattr(block, "use_parallel_residual", False) else norm, given)
    record("mlp-normed", norm, lambda x, output: bare_norm(x))
    record("mlp-in", block.mlp, given)
    record("mlp-gate", child(block.mlp, "gate_proj", "dense_h_to_4h", "c_fc"), returned)
    record("mlp-up", child(block.mlp, "up_proj"), returned)
    record("mlp-hidden", child(block.mlp, "down_proj", "dense_4h_to_h", "c_proj"), given)
    record("mlp-raw", block.mlp, returned)
    record("mlp-out", child(block, "post_feedforward_layernorm", "mlp"), returned)
    record("resid-post", block, returned)


@torch.no_grad()
def values(model: Any, tokens: torch.Tensor) -> dict[str, np.ndarray]:
    """The logits, and each hook point as POINT.LAYER."""
    seen: dict[str, np.ndarray] = {}
    body = getattr(model.base_model, "language_model", model.base_model)
    for layer, block in enumerate(child(body, "layers", "h")):
        watch(block, layer, seen)
    logits = model(tokens, use_cache=False).logits.numpy()
    return {"logits": logits, **seen}


def write_tiny(folder: Path, case: Case) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    published = json.dumps(case.config, indent=2) + "\n"
    (folder / "config.json").write_text(published)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn_like(parameter) / 3 + is_gain
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard_size)
    (folder / "generation_config.json").unlink()
    (folder / "config.json").rename(folder / "resaved.json")
    (folder / "config.json").write_text(published)
    case.rewrite(folder)
    tokens = torch.randint(3, SIZES["vocab_size"], (1, 10))
    model = load(folder, dtype=torch.float32, attn_implementation="eager")  # the others skip Gemma's cap
    np.savez_compressed(folder / "expected.npz", tokens=tokens, **values(model, tokens))


def write_real(file: Path, repo: str) -> None:
    """Five positions and about 32 evenly spaced coordinates, at the first, middle and last layers, in float64.

    `rounding` is the largest error of transformers itself in float32, as a share of that token's largest value.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = load(repo, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    continued = tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False)[0])
    tokens = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    positions = np.linspace(0, tokens.shape[1] - 1, 5).astype(int)
    depth = model.config.num_hidden_layers
    kept = ("logits", ".0", f".{depth // 2}", f".{depth - 1}")

    def sample(model: Any) -> dict[str, np.ndarray]:
        found = values(model, tokens).items()
        return {name: value[0, positions, :: value.shape[-1] // 32] for name, value in found if name.endswith(kept)}

    rounded = sample(model)
    exact = sample(load(repo, dtype=torch.float64))
    rounding = max((abs(rounded[name] - value).max(1) / abs(value).max(1)).max() for name, value in exact.items())
    file.parent.mkdir(exist_ok=True)
    facts = {"text": TEXT, "tokens": tokens, "positions": positions, "prompt": PROMPT, "continued": continued}
    np.savez_compressed(file, rounding=rounding, **facts, **{name: np.float32(value) for name, value in exact.items()})


def write_defaults(file: Path) -> None:
    families = sorted({case.config["model_type"] for case in CASES.values()})
    configs = [transformers.AutoConfig.for_model(family).to_json_string(use_diff=False) for family in families]
    file.write_text("[\n" + ",\n".join(json.dumps(json.loads(config)) for config in configs) + "\n]\n")


def main() -> None:
    for name, case in CASES.items():
        if not (folder := FIXTURES / "tiny" / name).exists():
            write_tiny(folder, case)
    for repo in (TESTS / "real-models.txt").read_text().split():
        if not (file := FIXTURES / "real" / f"{Path(repo).name}.npz").exists():
            write_real(file, repo)
    if not (file := FIXTURES / "defaults.json").exists():
        write_defaults(file)


if __name__ == "__main__":
    main()
