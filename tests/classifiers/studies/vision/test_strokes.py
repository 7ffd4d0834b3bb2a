import types

import pandas as pd
import pytest

from jaxbil.classifiers.studies.vision import strokes

UNSHOWN = "This run does not show that noise makes strokes"


def run_with(*regimes, image_shape=(28, 28)):
    """Each regime is its noise, its weight decay and its seeds' shares. The control is 0.1 throughout."""
    table = pd.DataFrame(
        {"regime": f"r{place}", "seed": seed, "noise": noise, "weight_decay": decay, "stroke_share": share}
        for place, (noise, decay, shares) in enumerate(regimes)
        for seed, share in enumerate(shares)
    )
    table = table.assign(learning_rate=1, stroke_share_control=0.1, diverged=table["stroke_share"].isna())
    return types.SimpleNamespace(table=table, results={"data": {"image_shape": image_shape}})


def test_the_finding_has_its_numbers_and_both_controls():
    assert strokes.finding(run_with((0, 0, [0.1, 0.2]), (0.5, 0, [0.7, 0.9])), "r1") == (
        "Noise makes strokes: with it, the eigenvectors are made of parts of their class's images. "
        "The 20 patterns that best describe a class's test images rebuild 80% of its top positive "
        "eigenvector in “r1”, and 15% in “r0”, which is the same without noise. Another class's patterns rebuild 10% "
        "and 10%, and any 20 rebuild 3% of a random picture."
    )


@pytest.mark.parametrize(
    ("regimes", "start"),
    [
        ([(0, 0, [0.2, 0.2]), (0.5, 0, [0.3, 0.9])], f"{UNSHOWN}: in “r1”, 1 of 2 models had the 25 points"),
        ([(0, 0, [0.2, 0.6]), (0.5, 0, [0.9, 0.9])], f"{UNSHOWN}, since they occur without it."),
        ([(0, 0, [0.2]), (0.1, 0, [0.2]), (0.5, 0, [0.9])], "Noise makes strokes in 1 of the 2 regimes"),
        ([(0, 0, [0.2]), (0.5, 1, [0.9])], "This run cannot tell"),  # it may be the weight decay
        ([(0, 0, [None]), (0.5, 0, [0.9])], "This run cannot tell"),
    ],
)
def test_nothing_more_is_said_than_the_numbers_show(regimes, start):
    assert strokes.finding(run_with(*regimes), "r1").startswith(start)


def test_images_that_twenty_patterns_span_say_nothing():
    runs = run_with((0, 0, [0.2]), (0.5, 0, [0.9]), image_shape=(4, 5))
    assert (strokes.finding(runs, "r1"), strokes.sections(runs)) == ("", [])
