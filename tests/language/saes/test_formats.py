import json
import shutil
import zipfile

import jax
import numpy as np
import pytest
from helpers import FIXTURES
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from jaxbil import CheckpointError, InputError, load_sae, save_model

SAES = FIXTURES / "saes"


def edited(tmp_path, name, **changes):
    folder = shutil.copytree(SAES / name, tmp_path / name)
    [path] = folder.glob("*.json")
    config = json.loads(path.read_text())
    config.get("trainer", config).update(changes)
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", sorted(path.name for path in SAES.iterdir()))
def test_matches_the_formats_own_library(name, tmp_path, caplog):
    expected = np.load(SAES / name / "expected.npz")
    sae = load_sae(SAES / name, **({"input_scale": 0.7} if "expected_average" in name else {}))
    save_model(sae, tmp_path / "stored")
    assert 0 < np.count_nonzero(expected["latents"]) < expected["latents"].size
    for model in (sae, load_sae(tmp_path / "stored")):
        assert model.config == sae.config
        assert_allclose(model.encode(expected["x"]), expected["latents"], atol=1e-4, rtol=0)
        assert_allclose(model(expected["x"]), expected["reconstruction"], atol=1e-4, rtol=0)
    assert "does not know" not in caplog.text


def write_tdooms(folder, encoder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {"w_enc.weight": encoder, "w_dec.weight": [[1, 2], [0, 1]], "b_dec": [1, 0]}
    weights.update({"w_enc.bias": np.ones(len(encoder))} if options.get("encoder_bias") else {})
    save_file({name: np.array(array, np.float32) for name, array in weights.items()}, folder / "model.safetensors")
    config = {"point": ["mlp_out", 3], "d_model": 2, "expansion": 1, "k": 1, "normalize": 9.0, **options}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("encoder", "options", "latents", "reconstruction"),
    [
        ([[-1, 0], [0, -1]], {}, [-2, 0], [-1, 0]),  # the largest signed value wins, with no ReLU
        ([[-1, 0], [0, 1]], {"encoder_bias": True, "passthrough": 1}, [0, 6], [13, 11]),
        ([[1, 0], [1, 1], [0, 1], [1, 0]], {"bilinear_encoder": True}, [0, 14], [29, 14]),
    ],
)
def test_tdooms_by_hand(tmp_path, encoder, options, latents, reconstruction):
    write_tdooms(tmp_path, encoder, **options)
    sae = load_sae(tmp_path)
    assert (sae.encode([3, 5]).tolist(), sae([3, 5]).tolist()) == (latents, reconstruction)
    assert jax.jit(lambda sae, x: sae(x))(sae, np.array([[[3, 5]]])).tolist() == [[reconstruction]]
    assert (sae.config.point, sae.config.layer) == ("mlp-out", 3)


def test_choosing_from_a_local_collection(tmp_path):
    for name, k in (("3-mlp-out-x1-k1", 1), ("3-mlp-out-x1-k2", 2), ("3-mlp-out-x1-k2-v0", 2)):
        write_tdooms(tmp_path / name, np.eye(2), k=k)
    assert load_sae(tmp_path, layer=3, point="mlp_out", k=1).config.k == 1
    assert load_sae(tmp_path, layer=3, point="mlp-out", tag="v0").config.k == 2
    with pytest.raises(CheckpointError, match="2 SAEs .* 3-mlp-out-x1-k1, 3-mlp-out-x1-k2"):
        load_sae(tmp_path, layer=3, point="mlp-out")


def test_old_signed_sparsify_selects_by_magnitude(tmp_path):
    folder = edited(tmp_path, "sparsify-topk", signed=True, k=2, transcode=None)
    weights, x = load_file(folder / "sae.safetensors"), np.load(folder / "expected.npz")["x"]
    pre = (x - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]
    assert_allclose(load_sae(folder).encode(x), pre * (np.abs(pre) >= np.sort(np.abs(pre))[:, -2:-1]), atol=1e-5)


def test_hook_points_come_from_either_kind_of_saelens_config():
    for name in ("saelens-standard", "saelens-old-topk"):
        config = load_sae(SAES / name).config
        assert (config.point, config.layer) == ("mlp-out", 2)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("saelens-standard", {"architecture": "temporal"}, "architecture to 'temporal'"),
        ("saelens-standard", {"architecture": "matching_pursuit"}, "architecture to 'matching_pursuit'"),
        ("saelens-standard", {"normalize_activations": "covariance_whitening"}, "'covariance_whitening'"),
        ("saelens-standard", {"d_sae": 13}, r"W_enc has shape \[6, 12\]"),
        ("saelens-jumprelu", {"architecture": "standard"}, "no place for: threshold"),
        ("saelens-expected_average_only_in", {}, "Pass input_scale"),
        ("saelens-old-standard", {"normalize_activations": True}, "Pass input_scale"),
        ("saelens-old-standard", {"activation_fn_str": "tanh-relu"}, "'tanh-relu'"),
        ("saelens-old-standard", {"finetuning_scaling_factor": True}, "finetuning_scaling_factor"),
        ("sparsify-topk", {"activation": "batchtopk"}, "'batchtopk'"),
        ("sparsify-topk", {"k": 13}, "k must be from 1 to 12"),
        ("sparsify-topk", {"skip_connection": True}, "lacks the tensor W_skip"),
        ("dictionary-AutoEncoder", {"dict_class": "CrossCoder"}, "'CrossCoder'"),
        ("dictionary-AutoEncoderTopK", {"k": 4}, "has k=3"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load_sae(edited(tmp_path, name, **changes))


def test_other_refusals(tmp_path):
    write_tdooms(tmp_path / "lookup", np.eye(2), token_lookup=True)
    with pytest.raises(CheckpointError, match="token_lookup"):
        load_sae(tmp_path / "lookup")
    for name in ("saelens-standard", "gemma-scope"):
        with pytest.raises(InputError, match="needs no input_scale"):
            load_sae(SAES / name, input_scale=2)
    with pytest.raises(InputError, match=r"call sae\(x\)"):
        load_sae(SAES / "saelens-layer_norm").decode(np.ones(12))


def test_an_npz_that_claims_more_than_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "params.npz", "w") as archive, archive.open("W_enc.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with pytest.raises(CheckpointError, match="params.npz .* more than it holds"):
        load_sae(tmp_path)


@pytest.mark.parametrize("name", ["saelens-standard", "sparsify-topk"])
@pytest.mark.parametrize("value", [False, 0, "", [], None, 1])
def test_an_unknown_setting_is_refused_whatever_its_value(tmp_path, name, value):
    with pytest.raises(CheckpointError, match="does not know: use_bias."):
        load_sae(edited(tmp_path, name, use_bias=value))


@pytest.mark.parametrize(
    ("place", "transcoder"),
    [
        ("my_transcoder/params.npz", True),
        ("downloads/Transcoder-5.npz", True),
        ("gemma-scope-2b-pt-transcoders/layer_3/width_16k/average_l0_54/params.npz", True),
        (f"models--google--gemma-scope-2b-pt-transcoders/snapshots/{'a' * 40}/layer_3/copy/params.npz", True),
        ("transcoder-project/gemma-scope-2b-pt-res/layer_3/width_16k/canonical/params.npz", False),
        ("plain/params.npz", False),
    ],
)
def test_a_gemma_scope_transcoder_is_known_from_its_name(tmp_path, place, transcoder):
    path = tmp_path / place
    path.parent.mkdir(parents=True)
    shutil.copy(SAES / "gemma-scope" / "params.npz", path)
    assert load_sae(path).config.transcoder == transcoder
    assert load_sae(path, transcoder=not transcoder).config.transcoder != transcoder
    if path.name == "params.npz":
        assert load_sae(path.parent).config.transcoder == transcoder


def test_a_transcoder_is_known_from_its_shape(tmp_path):
    arrays = dict(np.load(SAES / "gemma-scope" / "params.npz"))
    arrays.update(W_dec=arrays["W_dec"][:, :4], b_dec=arrays["b_dec"][:4])
    (tmp_path / "plain").mkdir()
    np.savez(tmp_path / "plain" / "params.npz", **arrays)
    assert load_sae(tmp_path / "plain").config.transcoder
    with pytest.raises(InputError, match="6 inputs to 4 outputs"):
        load_sae(tmp_path / "plain", transcoder=False)


def test_an_old_sparsify_transcoder_still_subtracts_its_bias(tmp_path):
    folder = edited(tmp_path / "old", "sparsify-topk", transcode=None)
    layer = shutil.copytree(folder, tmp_path / "skip-transcoder-64x" / "layers.3.mlp")
    config = load_sae(layer).config
    assert config.transcoder
    assert config.center


def test_files_that_say_what_they_are_overrule_the_name_and_the_user(tmp_path):
    folder = shutil.copytree(SAES / "saelens-standard", tmp_path / "transcoder")
    assert not load_sae(folder).config.transcoder
    with pytest.raises(InputError, match="says that this is no transcoder"):
        load_sae(folder, transcoder=True)
    with pytest.raises(InputError, match="True, False or None"):
        load_sae(folder, transcoder="yes")


def centred(tmp_path, name, hook="blocks.2.hook_resid_pre", flat=False):
    metadata = {"hook_name": hook, "model_from_pretrained_kwargs": {"center_writing_weights": True}}
    return edited(tmp_path, name, **(metadata if flat else {"metadata": metadata}))


@pytest.mark.parametrize(
    "name", ["standard", "gated", "topk-rescaled", "square-uncentred", "skip_transcoder", "old-topk"]
)
def test_centred_writing_weights_take_the_inputs_mean_away(tmp_path, name):
    x = np.load(SAES / f"saelens-{name}" / "expected.npz")["x"]
    as_in_training = x - x.mean(1, keepdims=True)
    plain = load_sae(SAES / f"saelens-{name}")
    sae = load_sae(centred(tmp_path, f"saelens-{name}", flat=name.startswith("old")))
    assert_allclose(sae.encode(x), plain.encode(as_in_training), atol=1e-5)
    assert_allclose(sae(x), plain(as_in_training), atol=1e-5)


def test_centring_applies_only_where_it_did_in_training(tmp_path):
    expected = np.load(SAES / "saelens-standard" / "expected.npz")
    sae = load_sae(centred(tmp_path / "heads", "saelens-standard", "blocks.2.attn.hook_z"))
    assert_allclose(sae.encode(expected["x"]), expected["latents"], atol=1e-5)
    with pytest.raises(CheckpointError, match="center_writing_weights.*Add its hook_name"):
        load_sae(centred(tmp_path / "nowhere", "saelens-standard", None))
    assert not sae.config.centred
    sae = load_sae(centred(tmp_path, "saelens-constant_norm_rescale"))
    assert sae.config.centred
    assert_allclose(sae.weights()["encoder"], load_sae(SAES / "saelens-constant_norm_rescale").weights()["encoder"])


def with_scaler(tmp_path, **scaler):
    folder = edited(tmp_path, "saelens-expected_average_only_in", l1_warm_up_steps=0, decoder_init_norm=0.1)
    (folder / "activation_scaler.json").write_text(json.dumps(scaler))
    return folder


def test_the_scale_comes_from_the_scaler_file(tmp_path, caplog):
    folder = with_scaler(tmp_path, scaling_factor=0.7, has_whitening=False)
    expected = np.load(folder / "expected.npz")
    for place in (folder, folder / "sae_weights.safetensors"):
        assert_allclose(load_sae(place)(expected["x"]), expected["reconstruction"], atol=1e-4)
    unscaled = load_file(folder / "sae_weights.safetensors")["W_dec"]
    assert_allclose(load_sae(folder, input_scale=1).weights()["decoder"], unscaled)
    assert not caplog.text


@pytest.mark.parametrize(
    ("scaler", "message"),
    [
        ({"scaling_factor": None}, "Pass input_scale"),
        ({"scaling_factor": 0}, "must be a positive number"),
        ({"scaling_factor": True}, "must be a positive number"),
        ({"scaling_factor": 2, "has_whitening": True}, "has_whitening"),
    ],
)
def test_a_scaler_file_without_a_usable_scale(tmp_path, scaler, message):
    with pytest.raises(CheckpointError, match=message):
        load_sae(with_scaler(tmp_path, **scaler))


@pytest.mark.parametrize("name", ["saelens-layer_norm", "saelens-constant_norm_rescale"])
def test_a_zero_input_leaves_the_gradient_finite(name):
    sae = load_sae(SAES / name)
    gradient = jax.grad(lambda x: sae(x)[0].sum())(np.outer([1.0, 0.0], np.arange(6)))
    assert np.isfinite(gradient).all()
    assert gradient[0].any()
