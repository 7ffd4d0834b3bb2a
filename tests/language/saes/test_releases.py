"""The layouts of published dictionaries, and where each says that it belongs."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import FIXTURES
from numpy.testing import assert_allclose

from jaxbil import CheckpointError, InputError, export_model, load_sae, save_model
from jaxbil.checkpoints import recognise
from jaxbil.language.saes.formats.hook_points import HookPoint
from jaxbil.language.saes.loading import load_sae_for

RELEASES = FIXTURES / "releases"
LLAMA = RELEASES / "EleutherAI/sae-llama"
GPT2_TRANSCODERS = RELEASES / "EleutherAI/skip-transcoder-gpt2"
GEMMA_1 = RELEASES / "google/gemma-scope-2b-pt-mlp/layer_3/width_16k/average_l0_9"
GEMMA_2 = RELEASES / "google/gemma-scope-2-270m-pt/mlp_out/layer_5_width_16k_l0_big"
GEMMA_2_TRANSCODER = RELEASES / "google/gemma-scope-2-270m-pt/transcoder/layer_5_width_16k_l0_big_affine"
CHECKPOINTS = RELEASES / "dictionary_learning/run/trainer_0/checkpoints"


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    [path] = folder.glob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("path", "place", "transcoder"),
    [
        (GEMMA_1 / "params.npz", HookPoint("mlp-out", 3), False),
        (GEMMA_2 / "params.safetensors", HookPoint("mlp-out", 5), False),
        (GEMMA_2_TRANSCODER / "params.safetensors", HookPoint("mlp-in", 5), True),
        (RELEASES / "jbloom/gpt2-mlp-out/v5_32k_layer_2/cfg.json", HookPoint("mlp-out", 2), False),
        (LLAMA / "layers.1.mlp/cfg.json", HookPoint("mlp-out", 1, raw_output=True), False),
        (GPT2_TRANSCODERS / "h.1.mlp/cfg.json", HookPoint("mlp-in", 1, raw_output=True), True),
        (CHECKPOINTS / "ae_2.pt", HookPoint("mlp-out", 2, raw_output=True), False),
    ],
    ids=["gemma-1", "gemma-2", "gemma-2-skip", "normalised", "sparsify", "sparsify-skip", "checkpoint"],
)
def test_a_release_matches_its_library_also_after_export(tmp_path, caplog, path, place, transcoder):
    expected = np.load(path.parent / "expected.npz")
    assert 0 < np.count_nonzero(expected["latents"]) < expected["latents"].size
    assert recognise(str(path)) == "sae"
    sae = load_sae(path)
    assert (HookPoint.of(sae.config), sae.config.transcoder) == (place, transcoder)
    export_model(sae, tmp_path / "layers.9")  # a name that would put it elsewhere
    for model in (sae, load_sae(tmp_path / "layers.9")):
        assert model.config == sae.config
        assert_allclose(model.encode(expected["x"]), expected["latents"], atol=1e-4, rtol=0)
        assert_allclose(model(expected["x"]), expected["reconstruction"], atol=1e-4, rtol=0)
    assert not caplog.text


def test_a_stored_sae_keeps_its_place_and_an_older_one_opens(tmp_path):
    sae = load_sae(LLAMA, layer=0)
    sae.config = dataclasses.replace(sae.config, centred=True)
    save_model(sae, tmp_path / "stored")
    assert load_sae_for(tmp_path / "stored", 5, "mlp-in").config == sae.config
    manifest = json.loads((tmp_path / "stored/model.json").read_text())
    del manifest["settings"]["raw_output"], manifest["settings"]["centred"]
    (tmp_path / "stored/model.json").write_text(json.dumps(manifest))
    assert HookPoint.of(load_sae(tmp_path / "stored").config) == HookPoint("mlp-out", 0)


def test_choosing_from_a_collection():
    assert HookPoint.of(load_sae(LLAMA, layer=1).config) == HookPoint("mlp-out", 1, raw_output=True)
    assert HookPoint.of(load_sae_for(LLAMA, 1, "resid-post").config) == HookPoint("resid-post", 1)
    assert load_sae_for(GPT2_TRANSCODERS, 1, "mlp-out").config.transcoder
    assert load_sae_for(RELEASES / "jbloom/gpt2-mlp-out", 2, "mlp-out").config.normalize == "layer_norm"
    for one, layer in ((LLAMA / "layers.0.mlp", 0), (GEMMA_1, 3), (GEMMA_2, 5), (CHECKPOINTS / "ae_2.pt", 2)):
        assert load_sae_for(one, 1, "mlp-out").config.layer == layer


@pytest.mark.parametrize(
    ("place", "choice", "error", "message"),
    [
        (LLAMA, {"layer": 2}, CheckpointError, "no SAE for layer 2.* It has: layers.0.mlp, layers.1, layers.1.mlp"),
        (LLAMA, {"layer": 1, "point": "mlp-in"}, CheckpointError, "layers.1.mlp reads mlp-out, not mlp-in"),
        (LLAMA, {"layer": 1, "point": "mlpout"}, InputError, "Did you mean 'mlp-out'"),
        (LLAMA, {"point": "mlp-out"}, InputError, "needs a layer"),
        (LLAMA, {}, CheckpointError, "choose one of a model's SAEs with layer="),
        (CHECKPOINTS, {}, CheckpointError, "holds a run's checkpoints. Name one"),
    ],
)
def test_wrong_choices(place, choice, error, message):
    with pytest.raises(error, match=message):
        load_sae(place, **choice)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "clt"}, "type to 'clt'"),
        ({"architecture": "top_k"}, "architecture to 'top_k'"),
        ({"affine_connection": False}, "no place for: affine_skip_connection"),
        ({"width": 13}, r"w_enc has shape \[6, 12\]"),
    ],
)
def test_gemma_scope_2_refusals(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load_sae(edited(GEMMA_2_TRANSCODER, tmp_path / "sae", **changes))


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("gemma-scope-2b-pt-res/layer_4/width_16k/canonical/params.npz", HookPoint("resid-post", 4)),
        ("gemma-scope-9b-it-att/layer_4/width_16k/canonical/params.npz", HookPoint("blocks.4.attn.hook_z", 4)),
        ("gemma-scope-2b-pt-transcoders/layer_4/width_16k/canonical/params.npz", HookPoint("mlp-normed", 4)),
        ("gemma-scope-2b-pt-res/embedding/width_4k/canonical/params.npz", HookPoint("hook_embed")),
        ("renamed/layer_4/width_16k/canonical/params.npz", HookPoint(None, 4)),
        ("mlp_out_all/layer_4_width_16k_l0_big/params.safetensors", HookPoint("mlp-out", 4)),
        ("transcoder_all/layer_4_width_16k_l0_big/params.safetensors", HookPoint("mlp-in", 4)),
    ],
)
def test_gemma_scope_is_placed_by_its_path_where_it_has_no_config(tmp_path, file, place):
    path = tmp_path / file
    path.parent.mkdir(parents=True)
    shutil.copy((GEMMA_1 if path.suffix == ".npz" else GEMMA_2) / path.name, path)
    config = load_sae(path.parent).config
    assert (HookPoint.of(config), config.transcoder) == (place, "transcoder" in file)


def test_an_old_sparsify_skip_connection_marks_a_transcoder(tmp_path):
    folder = edited(GPT2_TRANSCODERS / "h.1.mlp", tmp_path / "renamed/h.1.mlp/seed0", transcode=None)
    assert HookPoint.of(load_sae(folder).config) == HookPoint("mlp-in", 1, raw_output=True)
    assert load_sae(folder, transcoder=False).config.point == "mlp-out"


def trained(hook, version="6.1.0", model="gpt2", **settings):
    return {
        "hook_name": hook,
        "sae_lens_training_version": version,
        "model_name": model,
        "model_from_pretrained_kwargs": settings,
    }


NORMED = "blocks.2.ln2.hook_normalized"
STREAM = "blocks.2.hook_resid_post"
GEMMA_2_HOOK = {"hf_hook_name": "model.layers.2.pre_feedforward_layernorm.output"}


@pytest.mark.parametrize(
    ("metadata", "place"),
    [
        (trained("blocks.2.hook_mlp_in"), HookPoint("resid-mid", 2)),
        (trained("blocks.2.hook_mlp_in") | GEMMA_2_HOOK, HookPoint("mlp-in", 2)),
        (trained("blocks.2.mlp.hook_in"), HookPoint("mlp-in", 2)),
        (trained("blocks.2.mlp.hook_in", fold_ln=True), HookPoint("mlp-normed", 2)),
        (trained("blocks.2.attn.hook_z", "3.0.0"), HookPoint("blocks.2.attn.hook_z", 2)),
        (trained("model.layers.2.mlp"), HookPoint("mlp-out", 2, raw_output=True)),
        (trained(NORMED, "3.19.1"), HookPoint("mlp-normed", 2)),
        (trained(NORMED, "5.0.0"), HookPoint("mlp-in", 2)),
        (trained(NORMED, "5.0.0", fold_ln=True), HookPoint("mlp-normed", 2)),
        (trained(NORMED, "5.0.0", model="gemma-2-2b"), HookPoint("mlp-normed", 2)),
        (trained(STREAM, "3.19.1"), HookPoint("resid-post", 2, centred=True)),
        (trained(STREAM, "3.19.2"), HookPoint("resid-post", 2)),
        (trained(STREAM, "3.0.0", center_writing_weights=False), HookPoint("resid-post", 2)),
        (trained(STREAM, None), HookPoint("resid-post", 2)),
        ({"hook_point": STREAM}, HookPoint("resid-post", 2, centred=True)),
    ],
)
def test_transformer_lens_hooks(tmp_path, caplog, metadata, place):
    plain = FIXTURES / "saes/saelens-standard"
    sae = load_sae(edited(plain, tmp_path / "sae", metadata=metadata))
    assert HookPoint.of(sae.config) == place
    assert_allclose(sae.weights()["encoder"], load_sae(plain).weights()["encoder"])
    assert not caplog.text


@pytest.mark.parametrize("point", ["mlp-in", "mlp-normed"])
def test_a_hook_whose_meaning_changed_is_refused_until_it_is_settled(tmp_path, point):
    plain = FIXTURES / "saes/saelens-standard"
    sae = load_sae(edited(plain, tmp_path / "settled", metadata=trained(NORMED), jaxbil={"point": point}))
    assert sae.config.point == load_sae(export_model(sae, tmp_path / "exported")).config.point == point
    with pytest.raises(CheckpointError, match="before a LayerNorm's gain in TransformerLens 3"):
        load_sae(edited(plain, tmp_path / "unsure", metadata=trained(NORMED)))


@pytest.mark.parametrize("model", ["gpt2-small", "gemma-2-2b"])
def test_centring_is_folded_in_only_where_transformer_lens_applied_it(tmp_path, model):
    plain = FIXTURES / "saes/saelens-standard"
    sae = load_sae(edited(plain, tmp_path / "sae", metadata=trained(STREAM, model=model, center_writing_weights=True)))
    encoder = load_sae(plain).weights()["encoder"]
    assert_allclose(sae.weights()["encoder"], encoder - (model == "gpt2-small") * encoder.mean(1)[:, None], atol=1e-6)


@pytest.mark.parametrize(
    "place",
    [HookPoint("mlp-normed", 1), HookPoint("mlp-out", 2, raw_output=True), HookPoint("resid-pre", 0, centred=True)],
)
@pytest.mark.parametrize("name", ["saelens-old-standard", "gemma-scope", "sparsify-topk", "dictionary-AutoEncoder"])
def test_an_export_keeps_a_place_that_its_library_cannot_state(tmp_path, name, place):
    sae = load_sae(FIXTURES / "saes" / name)
    sae.config = place.applied_to(sae.config)
    assert load_sae(export_model(sae, tmp_path / "one.safetensors")).config == sae.config
