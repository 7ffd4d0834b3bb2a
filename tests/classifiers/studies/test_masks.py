import pytest

import jaxbil


@pytest.mark.slow
def test_masks_from_the_weights_send_images_to_the_target(small, tmp_path):
    effects = jaxbil.run_experiment(jaxbil.MaskConfig(**small, target=2, masks=1), tmp_path).tables["effects"]
    assert effects.query("strength == 0")["accuracy"].min() == 1
    sent = effects.query("strength == 5 and method == 'study'").groupby("mask")["to_target"].mean()
    assert sent["weights"] > max(0.9, sent["random"] + 0.3)
