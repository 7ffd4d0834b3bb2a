import pytest
from foreign_classifier import BODY, Net, X, saved
from numpy.testing import assert_allclose

import jaxbil
from jaxbil.checkpoints import recognise
from jaxbil.cli import main

MODULES = {**BODY, "left": "w1", "right": "w2"}

NAMES = ("--names", "w1=left", "w2=right")


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_info_convert_and_export_take_the_mapping(tmp_path, capsys):
    net = Net(MODULES, residual=True)
    path = saved(net.state, tmp_path)
    assert run("convert", path, tmp_path / "stored") == 2
    assert "--names w1=ROLE" in capsys.readouterr().err
    assert run("info", path, *NAMES) == 0
    assert "blocks.0.down.weight [4, 6]" in " ".join(capsys.readouterr().out.split())
    for command, name in (("convert", "stored"), ("export", "out.safetensors")):
        assert run(command, path, tmp_path / name, "--residual", *NAMES) == 0
        assert recognise(str(tmp_path / name)) == "bilinear_mlp"
        assert_allclose(jaxbil.load_classifier(tmp_path / name)(X), net(X), atol=1e-5)
    with pytest.raises(jaxbil.CheckpointError, match="Leave out the names"):
        jaxbil.load_classifier(tmp_path / "stored", names={"w1": "left"})


def test_a_folder_with_its_authors_config_is_recognised(tmp_path):
    saved(Net(BODY).state, tmp_path).rename(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"n_layer": 1, "d_hidden": 6}')
    assert recognise(str(tmp_path)) == "bilinear_mlp"
