import pytest

import jaxbil
from jaxbil.study.registry import _shipped


@pytest.mark.parametrize("path", sorted(_shipped().glob("*.py")), ids=lambda path: path.name)
def test_every_config_has_a_quick_variant_and_names_its_others(path):
    assert jaxbil.load_config(f"{path}:quick") != jaxbil.load_config(path)
    with pytest.raises(jaxbil.ConfigError, match="Choose from") as caught:
        jaxbil.load_config(f"{path}:nonsense")
    for variant in str(caught.value).split("Choose from: ")[1].rstrip(".").split(", "):
        jaxbil.load_config(f"{path}:{variant}")
