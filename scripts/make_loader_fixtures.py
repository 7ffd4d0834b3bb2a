"""Write the missing ones of tests/fixtures/saes, torch and releases, with the libraries that own those formats.

In an environment of its own:

    pip install torch==2.13.0 sae-lens eai-sparsify wandb && pip install --no-deps dictionary-learning

Every parameter is random. Each SAE's expected.npz has inputs, and the library's latents and reconstruction.
"""

import argparse
import importlib
import importlib.machinery
import json
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
import transformers
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.registry import get_sae_class
from safetensors.torch import save_file
from torch import nn

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
WIDTH, LATENTS, K = 6, 12, 3
RELEASES = FIXTURES / "releases"  # laid out as published, since their paths say what their files do not
X = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0)) * 2 + 0.5


def randomize(module: nn.Module) -> Any:
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) / 2  # keeps the strides, which some files have column-major
    return module


def folder_for(name: str) -> Path:
    folder = FIXTURES / "saes" / name
    folder.mkdir(parents=True)
    return folder


def record(folder: Path, latents: torch.Tensor, reconstruction: torch.Tensor) -> None:
    np.savez(folder / "expected.npz", x=X.numpy(), latents=latents.numpy(), reconstruction=reconstruction.numpy())


def saelens_sae(name: str, architecture: str, old: dict[str, Any] | None = None, **settings: Any) -> None:
    """With `old`, the config is replaced by a flat one, as versions before 6 wrote it."""
    folder, (sae_class, config_class) = folder_for(f"saelens-{name}"), get_sae_class(architecture)
    config = config_class(**{"d_in": WIDTH, "d_sae": LATENTS, **settings})
    config.metadata.hook_name = "blocks.2.hook_mlp_out"
    randomize(sae_class(config)).save_model(folder)
    if old is not None:
        flat = {"d_in": WIDTH, "d_sae": LATENTS, "dtype": "float32", "hook_point": "blocks.2.hook_mlp_out", **old}
        (folder / "cfg.json").write_text(json.dumps(flat))
    sae = sae_lens.SAE.load_from_disk(folder)
    if config.normalize_activations == "expected_average_only_in":
        sae.fold_activation_norm_scaling_factor(0.7)
    reconstruction = sae(X)
    record(folder, sae.encode(X), reconstruction)


def saelens_saes() -> None:
    for architecture in ("standard", "jumprelu", "gated"):
        saelens_sae(architecture, architecture)
    for architecture in ("transcoder", "skip_transcoder", "jumprelu_transcoder", "jumprelu_skip_transcoder"):
        saelens_sae(architecture, architecture, d_out=5, apply_b_dec_to_input=False)
    for architecture in ("topk", "abstopk"):
        saelens_sae(architecture, architecture, k=LATENTS - K)  # large, so that negative values compete
        saelens_sae(f"{architecture}-rescaled", architecture, k=K, rescale_acts_by_decoder_norm=True)
    for mode in ("layer_norm", "constant_norm_rescale", "expected_average_only_in"):
        saelens_sae(mode, "standard", normalize_activations=mode)
    saelens_sae("square-uncentred", "standard", d_sae=WIDTH, apply_b_dec_to_input=False)
    saelens_sae("old-standard", "standard", old={"normalize_activations": False})
    topk = {"architecture": "standard", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": K}}
    saelens_sae("old-topk", "topk", old=topk, k=K)


def gemma_scope() -> None:
    folder, rng = folder_for("gemma-scope"), np.random.default_rng(0)
    shapes = {"W_enc": (WIDTH, LATENTS), "W_dec": (LATENTS, WIDTH), "b_dec": WIDTH, "b_enc": LATENTS}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in {**shapes, "threshold": LATENTS}.items()}
    np.savez(folder / "params.npz", **arrays)
    with mock.patch.object(pretrained_sae_loaders, "hf_hub_download", return_value=folder / "params.npz"):
        config, state, _ = pretrained_sae_loaders.gemma_2_sae_huggingface_loader(
            "google/gemma-scope-2b-pt-res", "layer_0/width_16k", cfg_overrides={"d_in": WIDTH, "d_sae": LATENTS}
        )
    sae = sae_lens.SAE.from_dict(pretrained_sae_loaders.handle_config_defaulting(config))
    sae.load_state_dict(state)
    record(folder, sae.encode(X), sae(X))


def sparsify_saes() -> None:
    variants: dict[str, dict[str, Any]] = {
        "topk": {"expansion_factor": 2, "k": LATENTS - K},
        "groupmax": {"num_latents": LATENTS, "k": K, "activation": "groupmax"},
        "skip-transcoder": {"num_latents": WIDTH, "k": K, "transcode": True, "skip_connection": True},
    }
    for name, settings in variants.items():
        folder = folder_for(f"sparsify-{name}")
        randomize(sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(**settings))).save_to_disk(folder)
        sae = sparsify.SparseCoder.load_from_disk(folder)
        output = sae(X)
        latents = torch.zeros(len(X), sae.num_latents).scatter(1, output.latent_indices, output.latent_acts)
        record(folder, latents, output.sae_out)


def dictionary_class(module: str, name: str) -> Any:
    # Skips the packages' __init__ files, which import the whole training stack.
    spec: Any = importlib.machinery.PathFinder.find_spec("dictionary_learning")
    for package, folder in (("dictionary_learning", ""), ("dictionary_learning.trainers", "trainers")):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(Path(spec.origin).parent / folder)]
    return getattr(importlib.import_module(f"dictionary_learning.{module}"), name)


def dictionary_learning_saes() -> None:
    plain = ("AutoEncoder", "AutoEncoderNew", "GatedAutoEncoder", "JumpReluAutoEncoder")
    classes: list[tuple[str, str, tuple[Any, ...]]] = [
        *(("dictionary", name, ()) for name in plain),
        ("trainers.top_k", "AutoEncoderTopK", (K,)),
        ("trainers.batch_top_k", "BatchTopKSAE", (K,)),
        ("trainers.matryoshka_batch_top_k", "MatryoshkaBatchTopKSAE", (K, [4, 8])),
    ]
    for module, name, arguments in classes:
        sae = randomize(dictionary_class(module, name)(WIDTH, LATENTS, *arguments))
        if arguments:
            sae.threshold.fill_(0.8)
        trainer = {"dict_class": name, "activation_dim": WIDTH, "dict_size": LATENTS, "k": K, "layer": 2}
        for interrupted in (False, True)[: 1 + (name in ("GatedAutoEncoder", "BatchTopKSAE"))]:
            folder = folder_for(f"dictionary-{name}" + "-interrupted" * interrupted)
            (folder / "config.json").write_text(json.dumps({"trainer": trainer}))
            state = sae.state_dict()
            torch.save({"step": 5, "ae": state, "norm_factor": 1.7} if interrupted else state, folder / "ae.pt")
            if interrupted:
                sae.scale_biases(1.7)
            record(folder, sae.encode(X), sae(X))


def torch_files() -> None:
    folder, base = FIXTURES / "torch", torch.arange(24.0)
    folder.mkdir()
    tensors = {
        "plain": base.reshape(4, 6),
        "transposed": base.reshape(4, 6).T,
        "offset": base[5:20:3],
        "repeated": base[:2].expand(3, 2),
        "scalar": base[7],
        "empty": torch.zeros(0, 3),
        "parameter": nn.Parameter(base[:3].clone()),
        **{str(dtype): base.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.double, torch.long, torch.bool)},
    }
    saved = {"state": tensors, "config": argparse.Namespace(width=4, device=torch.device("cpu")), "steps": [1, 2.5]}
    for name, zipped in (("zip", True), ("legacy", False)):
        torch.save(saved, folder / f"{name}.pt", _use_new_zipfile_serialization=zipped)
    torch.save(nn.Sequential(nn.Linear(2, 2)), folder / "module.pt")
    torch.save({"weight": torch.eye(2).to_sparse()}, folder / "sparse.pt")

    # A classifier in the original authors' layout, with biases and a residual connection.
    parts = {
        "embed": nn.Linear(20, 8, False),
        "blocks": nn.ModuleList([nn.Linear(8, 16)]),
        "head": nn.Linear(8, 3, False),
    }
    model, x = randomize(nn.ModuleDict(parts)), torch.rand(5, 20)
    left, right = model.blocks[0](model.embed(x)).chunk(2, dim=-1)
    torch.save({"model": model.state_dict(), "config": saved["config"]}, folder / "classifier.pt")
    np.savez(folder / "classifier.npz", x=x.numpy(), logits=model.head(model.embed(x) + left * right).numpy())


def load_with_saelens(loader: Any, repo: str, folder: str, **overrides: Any) -> None:
    """Record what one of SAELens's loaders makes of a release, with the fixtures standing for the Hub."""

    def download(repo_id: str, filename: str, subfolder: str = "", **_: Any) -> Path:
        return RELEASES / repo_id / subfolder / filename

    shapes = {"w_enc": [WIDTH, LATENTS], "w_dec": [LATENTS, WIDTH]}
    with (
        mock.patch.object(pretrained_sae_loaders, "hf_hub_download", download),
        mock.patch.object(pretrained_sae_loaders, "get_safetensors_tensor_shapes", return_value=shapes),
    ):
        config, state, _ = loader(repo, folder, cfg_overrides=overrides)
    sae = sae_lens.SAE.from_dict(pretrained_sae_loaders.handle_config_defaulting(config))
    sae.load_state_dict(state)
    reconstruction = sae(X)
    record(RELEASES / repo / folder, sae.encode(X), reconstruction)


def gemma_tensors() -> dict[str, torch.Tensor]:
    shapes = {"w_enc": (WIDTH, LATENTS), "w_dec": (LATENTS, WIDTH), "b_dec": WIDTH, "b_enc": LATENTS}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"threshold": torch.rand(LATENTS)}


def gemma_scope_releases() -> None:
    """No library writes these files, so they follow the published ones, and SAELens reads them."""
    repo = "google/gemma-scope-2b-pt-mlp"
    folder = "layer_3/width_16k/average_l0_9"
    (RELEASES / repo / folder).mkdir(parents=True)
    np.savez(RELEASES / repo / folder / "params.npz", **gemma_tensors())
    load_with_saelens(pretrained_sae_loaders.gemma_2_sae_huggingface_loader, repo, folder, d_in=WIDTH, d_sae=LATENTS)

    repo = "google/gemma-scope-2-270m-pt"
    for folder in ("mlp_out/layer_5_width_16k_l0_big", "transcoder/layer_5_width_16k_l0_big_affine"):
        transcoder = folder.startswith("transcoder")
        config = {
            "hf_hook_point_in": f"model.layers.5.{'pre' if transcoder else 'post'}_feedforward_layernorm.output",
            "hf_hook_point_out": "model.layers.5.post_feedforward_layernorm.output",
            "width": LATENTS,
            "model_name": "google/gemma-3-270m-pt",
            "architecture": "jump_relu",
            "l0": 6,
            "affine_connection": transcoder,
            "type": "transcoder" if transcoder else "sae",
        }
        skip = {"affine_skip_connection": torch.randn(WIDTH, WIDTH)} if transcoder else {}
        (RELEASES / repo / folder).mkdir(parents=True)
        (RELEASES / repo / folder / "config.json").write_text(json.dumps(config))
        save_file(gemma_tensors() | skip, RELEASES / repo / folder / "params.safetensors")
        load_with_saelens(pretrained_sae_loaders.gemma_3_sae_huggingface_loader, repo, folder)


def normalised_release() -> None:
    """A top-k SAE behind a layer norm, with the flat config of OpenAI's SAEs for GPT-2."""
    repo = "jbloom/gpt2-mlp-out"
    folder = "v5_32k_layer_2"
    randomize(sae_lens.TopKSAE(sae_lens.TopKSAEConfig(d_in=WIDTH, d_sae=LATENTS, k=K))).save_model(
        RELEASES / repo / folder
    )
    config = {
        "architecture": "standard",
        "d_in": WIDTH,
        "d_sae": LATENTS,
        "dtype": "float32",
        "model_name": "gpt2-small",
        "hook_name": "blocks.2.hook_mlp_out",
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": K},
        "normalize_activations": "layer_norm",
        "sae_lens_training_version": None,
    }
    (RELEASES / repo / folder / "cfg.json").write_text(json.dumps(config))
    sae = sae_lens.SAE.load_from_disk(RELEASES / repo / folder)
    reconstruction = sae(X)
    record(RELEASES / repo / folder, sae.encode(X), reconstruction)


def sparsify_releases() -> None:
    """sparsify's trainer names the folders, after the modules of an untrained model."""
    sizes = {"vocab_size": 8, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1}
    models = {
        "sae-llama": (transformers.LlamaConfig(**sizes, intermediate_size=8), ["layers.*.mlp", "layers.1"]),
        "skip-transcoder-gpt2": (transformers.GPT2Config(**sizes), ["h.1.mlp"]),
    }
    for name, (model_config, hookpoints) in models.items():
        transcode = "transcoder" in name
        coder = sparsify.SparseCoderConfig(num_latents=LATENTS, k=K, transcode=transcode, skip_connection=transcode)
        config = sparsify.TrainConfig(coder, hookpoints=hookpoints, log_to_wandb=False)
        trainer = sparsify.Trainer(config, range(64), transformers.AutoModel.from_config(model_config))
        root = RELEASES / "EleutherAI" / name
        for hookpoint, sae in trainer.saes.items():
            randomize(sae).save_to_disk(root / hookpoint)
            output = sae(X)
            latents = torch.zeros(len(X), LATENTS).scatter(1, output.latent_indices, output.latent_acts)
            record(root / hookpoint, latents, output.sae_out)
        config.save_json(root / "config.json")


def dictionary_learning_run() -> None:
    class Buffer(list[torch.Tensor]):
        config = {"io": "out"}  # noqa: RUF012

    trainer = {
        "trainer": dictionary_class("trainers.top_k", "TopKTrainer"),
        **{"activation_dim": WIDTH, "dict_size": LATENTS, "k": K, "steps": 4, "warmup_steps": 1, "lr": 0.1},
        **{"layer": 2, "lm_name": "toy", "submodule_name": "mlp_out_layer_2", "device": "cpu"},
    }
    root = RELEASES / "dictionary_learning" / "run"
    sys.modules["dictionary_learning.evaluation"] = mock.Mock()  # unused here, and it imports nnsight
    train = dictionary_class("training", "trainSAE")
    with torch.enable_grad():
        train(Buffer([X] * 4), [trainer], steps=4, save_steps=[2], save_dir=str(root), device="cpu")
    folder = root / "trainer_0" / "checkpoints"
    sae = dictionary_class("trainers.top_k", "AutoEncoderTopK").from_pretrained(folder / "ae_2.pt")
    record(folder, sae.encode(X), sae(X))


MAKERS = {
    "saes": (saelens_saes, gemma_scope, sparsify_saes, dictionary_learning_saes),
    "torch": (torch_files,),
    "releases": (gemma_scope_releases, normalised_release, sparsify_releases, dictionary_learning_run),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for kind, makers in MAKERS.items():
            if not (FIXTURES / kind).exists():
                for make in makers:
                    make()
