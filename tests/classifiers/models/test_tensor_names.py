import re

import numpy as np
import pytest
from foreign_classifier import BODY, Net, X, saved
from numpy.testing import assert_allclose

from jaxbil import CheckpointError, InputError, load_classifier
from jaxbil.checkpoints import recognise
from jaxbil.classifiers.models.tensor_names import parse_names

BLOCKS = {**BODY, "left": "blocks.{}.mlp.L", "right": "blocks.{}.mlp.R", "down": "blocks.{}.mlp.D"}
UNCOMMON = {"embed": "fc1", "left": "layers.{}.w1", "right": "layers.{}.w2", "down": "layers.{}.w3", "head": "fc2"}


def without(modules, *roles):
    return {role: module for role, module in modules.items() if role not in roles}


def assert_computes(net, path, names=""):
    model = load_classifier(path, residual=net.residual, names=parse_names([names]))
    assert_allclose(model(X), net(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "net",
    [
        Net(BODY),
        Net(BODY, biased=["left"]),
        Net(BODY, biased=["right", "head"], residual=True),
        Net(BLOCKS, layers=12, residual=True),
        Net({**BODY, "left": "body.{}.left", "right": "body.{}.right", "down": "body.{}.down"}, layers=2, biased=[]),
        Net({"embed": "W_E", "left": "left{}", "right": "right{}", "head": "unembed"}, layers=2),
        Net({role: f"_orig_mod.module.{module}" for role, module in BLOCKS.items()}, layers=2),
        Net(without(BODY, "embed")),
        Net(without(BODY, "head")),
    ],
)
def test_common_names_need_no_mapping(net, tmp_path):
    path = saved(net.state, tmp_path)
    assert recognise(str(path)) == "bilinear_mlp"
    assert_computes(net, path)


@pytest.mark.parametrize(
    ("modules", "names"),
    [
        (UNCOMMON, "fc1=embed w1=left w2=right w3=down fc2=head"),
        (UNCOMMON, "fc1.weight=embed layers.N.w1=left layers.*.w2=right w3=down fc2=head"),
        (UNCOMMON, "fc1=embed layers.0.w1=left layers.1.w1=left w2=right w3=down fc2=head"),
        ({**BLOCKS, "left": "fc{}a", "right": "fc{}b"}, "fc*a=left fc*b=right"),
        ({**BLOCKS, "left": "blocks.{}.mlp.R", "right": "blocks.{}.mlp.D", "down": "{}.p"}, "R=left D=right p=down"),
        ({"embed": "0", "left": "1.{}.f.0", "right": "1.{}.f.1", "head": "2"}, "0=embed f.0=left f.1=right 2=head"),
        ({**BLOCKS, "left": "{}.a.fc", "right": "{}.b.fc"}, "a.fc=left fc=right"),
    ],
)
def test_a_mapping_covers_every_layer_weight_and_bias(modules, names, tmp_path):
    net = Net(modules, layers=2)
    assert_computes(net, saved(net.state, tmp_path), names)


def test_the_user_numbers_layers_whose_names_do_not(tmp_path):
    net = Net(BLOCKS, layers=2)
    state = {name.replace("blocks.0", "outer").replace("blocks.1", "inner"): array for name, array in net.state.items()}
    path = saved(state, tmp_path)
    with pytest.raises(CheckpointError, match="do not show which layers inner.mlp.* and outer.mlp"):
        load_classifier(path)
    roles = {"L": "left", "R": "right", "D": "down"}
    pairs = [f"{block}.mlp.{key}={roles[key]}.{n}" for n, block in enumerate(["outer", "inner"]) for key in roles]
    assert_computes(net, path, " ".join(pairs))


def test_bare_transposed_and_fused_parameters(tmp_path):
    net = Net(BODY)
    state = dict(net.state)
    state["W"] = np.concatenate([state.pop("body.left.weight"), state.pop("body.right.weight")]).T
    state["bias"] = np.concatenate([state.pop("body.left.bias"), state.pop("body.right.bias")])
    assert_computes(net, saved(state, tmp_path), "W=both.T bias=both.bias")


def test_what_is_left_out_or_assumed_is_said(tmp_path, caplog):
    net = Net(without(BLOCKS, "head"), layers=2)
    state = {name.replace("blocks.1", "blocks.2"): array for name, array in net.state.items()}
    path = saved({**state, "meter.count": np.ones(1, int)}, tmp_path)
    with pytest.raises(CheckpointError, match="Layer 2 follows layer 0") as refusal:
        load_classifier(path, names={"meter": "ignore"})
    advised = re.search(r"--names (.*) \(in Python", str(refusal.value))[1]
    assert_computes(net, path, f"meter=ignore {advised}")
    for remark in ("as the names ask: meter.count.", "4 outputs are read as logits"):
        assert remark in caplog.text


def test_a_tensor_beside_the_state_dict_is_named(tmp_path, monkeypatch, caplog):
    net = Net(BODY)
    monkeypatch.setattr("jaxbil.storage.tensors.load_torch", lambda _: {"state_dict": net.state, "mean": np.ones(20)})
    (tmp_path / "net.pt").write_bytes(b"PK")
    assert_computes(net, tmp_path / "net.pt")
    assert "beside its state dict: mean." in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"body.norm.weight": [4]}, "norm layer: body.norm.weight."),
        ({"bn1.running_mean": [4]}, "--names bn1=ignore"),
        ({"layers.0.mix.weight": [4, 4]}, "--names 'layers.*.mix=ROLE' (in Python, names={'layers.*.mix': 'ROLE'})"),
        ({"body.left": [6, 4]}, "unknown: body.left."),
        ({"classifier.weight": [3, 4]}, "Both classifier.weight and head.weight would be the head weight"),
        ({"head.weight": None}, "head.bias is the head bias, but its matrix is missing"),
        ({"body.right.weight": None, "body.right.bias": None}, "body.left.weight as left"),
        ({"body.right.weight": [6, 5]}, "body.left.weight [6, 4] and body.right.weight [6, 5] must have the same"),
        ({"embed.weight": [5, 20], "embed.bias": [5]}, "body.left.weight [6, 4] takes 4 values, but gets 5 from embed"),
        ({"body.down.weight": [4, 7]}, "body.down.weight [4, 7] takes 7 values, but gets 6 from body.left.weight"),
        ({"head.weight": [3, 6]}, "head.weight [3, 6] takes 6 values, but gets 4 from body.down.weight [4, 6]"),
        ({"body.left.bias": [4]}, "its bias body.left.bias has shape [4]"),
        ({"embed.weight": [4, 1, 4, 5]}, "embed.weight [4, 1, 4, 5] is no matrix"),
        ({"body.down.weight": [5, 6], "body.down.bias": [5]}, "no residual connection: a layer takes 4 values"),
    ],
)
def test_errors_use_the_files_own_names(changes, message, tmp_path):
    state = {name: array for name, array in Net(BODY).state.items() if name not in changes}
    state.update({name: np.ones(shape, np.float32) for name, shape in changes.items() if shape})
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load_classifier(saved(state, tmp_path), residual=True)


def test_blocks_alone_are_bilinear_only_if_the_user_says_so(tmp_path):
    weight = np.random.default_rng(0).uniform(size=(6, 20)).astype(np.float32)
    path = saved({"blocks.0.weight": weight}, tmp_path)
    assert recognise(str(path)) == "tensors"
    with pytest.raises(CheckpointError, match="may be an ordinary linear layer"):
        load_classifier(path)
    model = load_classifier(path, names={"blocks.*": "both"})
    assert_allclose(model(X), (X @ weight[:3].T) * (X @ weight[3:].T), rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("w1", InputError, "MODULE=ROLE pairs"),
        ("w1=left w1=right", InputError, "both left and right"),
        ("w1=lft", InputError, "Did you mean 'left'?"),
        ("left=w1", InputError, "role second: w1=left"),
        ("fc1=embed.0", InputError, "belongs to no layer"),
        ("fc_1=embed", CheckpointError, "Did you mean 'fc1'?"),
    ],
)
def test_mistakes_in_the_mapping(names, error, message, tmp_path):
    with pytest.raises(error, match=re.escape(message)):
        load_classifier(saved(Net(UNCOMMON).state, tmp_path), names=parse_names([names]))


@pytest.mark.parametrize("wrapper", ["net2.", "0."])
def test_a_wrapper_may_have_a_number_in_its_name(wrapper, tmp_path):
    net = Net(BODY)
    path = saved({wrapper + name: array for name, array in net.state.items()}, tmp_path)
    assert_allclose(load_classifier(path)(X), net(X), atol=1e-5)
