import numpy as np
import pytest

from jaxbil import ConfigError, Regime, VisionConfig, load_config


def test_the_default_is_the_studys_protocol():
    config = load_config("vision.py")
    assert (config.dataset, config.seeds, config.epochs) == ("mnist", (42, 43, 44, 45, 46), 100)
    assert (config.batch_size, config.learning_rate, config.width) == (2048, 1e-3, 256)
    regimes = {name: (regime.noise, regime.weight_decay) for name, regime in config.regimes.items()}
    assert regimes == {"none": (0, 0), "noise": (0.5, 0), "wd": (0, 1), "full": (0.5, 1)}


def test_values_as_people_give_them():
    for seeds in ([1, 2], range(1, 3), np.array([1, 2]), list(np.array([1, 2]))):
        assert VisionConfig(seeds=seeds).seeds == (1, 2)
    assert VisionConfig(seeds=5, learning_rate=1).seeds == (5,)
    assert list(VisionConfig(regimes="wd, none").regimes) == ["wd", "none"]
    assert load_config("vision", regimes="wd,full", **{"regimes.full.noise": 0.1}).regimes["full"] == Regime(
        noise=0.1, weight_decay=1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 3}, "Unknown config key 'epoch'. Did you mean 'epochs'"),
        ({"self": 1}, "Unknown config key 'self'"),
        ({"epochs": 2.5}, "'epochs' should be a valid integer; got 2.5"),
        ({"epochs": True}, "'epochs' should be a valid integer"),
        ({"epochs": 0}, "'epochs' should be greater than 0"),
        ({"learning_rate": float("nan")}, "'learning_rate' should be a finite number"),
        ({"seeds": ()}, "at least one seed"),
        ({"seeds": range(100_000)}, "at most 10,000 values"),
        ({"seeds": range(10**30)}, "at most 10,000 values"),
        ({"seeds": (1, 1)}, "appears twice"),
        ({"seeds": (1, "a")}, "'seeds.1' should be a valid integer"),
        ({"regimes": ["ful"]}, "Did you mean 'full'"),
        ({"regimes": {}}, "at least one regime"),
        ({"regimes.ful.noise": 1}, "Did you mean 'full'"),
        ({"regimes.full.nois": 1}, "regimes.full.*Did you mean 'noise'"),
        ({"regimes.full.noise": -1}, "regimes.full.*'noise' should be greater"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ConfigError, match=message):
        load_config("vision.py", **change)


def test_assignment_is_checked():
    config = VisionConfig()
    config.epochs = 3
    assert config.epochs == 3
    with pytest.raises(ConfigError, match="Did you mean 'epochs'"):
        config.epoch = 3


@pytest.mark.parametrize("signature", ["", "variant", "variant='default'"])
def test_a_file_of_ones_own_as_windows_saves_it(tmp_path, signature):
    text = f"import jaxbil\r\ndef get_config({signature}):\r\n    return jaxbil.VisionConfig(epochs=7)\r\n"
    (tmp_path / "a:b.py").write_bytes(text.encode("utf-8-sig"))
    assert load_config(tmp_path / "a:b.py").epochs == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "defines no get_config"),
        ("def get_config(variant):\n    return {}", "must return a config"),
        ("def get_config(variant):\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def get_config(", "SyntaxError"),
    ],
)
def test_broken_files(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "mine.py")


def test_unknown_files_and_variants():
    with pytest.raises(ConfigError, match="Did you mean 'vision.py'"):
        load_config("vison.py")
    with pytest.raises(ConfigError, match="no variant 'quik'"):
        load_config("vision.py:quik")
