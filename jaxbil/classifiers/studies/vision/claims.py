"""The vision claims of the reproduction study's Table 1, judged by its section 2.2.

Where the reproduction study judges by eye or gives no threshold, the claim's note says what stands in for that.
"""

import functools
from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import STROKES
from jaxbil.classifiers.studies.config import DATA_KEYS, NOT_MNIST, VisionConfig
from jaxbil.classifiers.studies.vision.one_layer import ACCURACY_WHEN_TRUNCATED, ACCURACY_WITH_TOO_FEW, KEPT, TOO_FEW
from jaxbil.study.claims import Claim, Protocol, finished_seeds

# On MNIST: test accuracy in per cent, and effective rank in the embedding basis.
ACCURACY = {"none": 97.49, "noise": 98.34, "wd": 97.49, "full": 98.01}
RANK = {"none": 38.5, "noise": 82.2, "wd": 15.5, "full": 26.0}

STROKE_MARGIN = 25  # in points, from which an eigenvector counts as made of its class's strokes

_UNREGULARISED = "unregularised models"
_OUR_TEST = "The reproduction study judges by eye; this measure and its threshold are jaxbil's."


def judge(table: pd.DataFrame, config: VisionConfig, dataset: str | None, majority: float) -> list[Claim]:
    """`dataset` is the official data set that the data matches, if any, and `majority` its commonest class's share."""
    claim = functools.partial(_claim, table, config, dataset)
    return [
        claim(
            ("wd", "none"),
            lambda wd, none: wd.effective_rank_embed / none.effective_rank_embed,
            label="V1",
            statement="Weight decay makes the interactions low-rank",
            measure="effective rank, wd ÷ none, embedding basis",
            control=_UNREGULARISED,
            published=RANK["wd"] / RANK["none"],
            below=0.5,
            also_fashion=True,
        ),
        claim(
            ("wd", "none"),
            lambda wd, none: wd.effective_rank_input / none.effective_rank_input,
            label="V1",
            statement="The same holds over the pixels",
            measure="effective rank, wd ÷ none, input basis",
            control=_UNREGULARISED,
            below=0.5,
            also_fashion=True,
            note="The reproduction study defines its matrices over the input, but ranks them in the embedding basis.",
        ),
        claim(
            ("full", "none"),
            lambda full, none: stroke_margin(full),
            label="V2",
            statement="Regularised eigenvectors are made of their class's strokes",
            measure=(
                f"% of the top positive eigenvector in its class's {STROKES} main directions of test images, "
                "minus the % in another class's, full"
            ),
            control=_UNREGULARISED,
            of_control=lambda full, none: stroke_margin(none),
            above=STROKE_MARGIN,
            note=_OUR_TEST,
        ),
        claim(
            ("none", "full"),
            lambda none, full: none.roughness / full.roughness,
            label="V3",
            statement="Unregularised eigenvectors look like noise",
            measure="roughness of the top positive eigenvectors, none ÷ full",
            control="fully regularised models",
            above=1,
            note=_OUR_TEST,
        ),
        claim(
            ("noise", "none"),
            lambda noise, none: noise.effective_rank_embed / none.effective_rank_embed,
            label="V4",
            statement="Noise raises the rank",
            measure="effective rank, noise ÷ none, embedding basis",
            control=_UNREGULARISED,
            published=RANK["noise"] / RANK["none"],
            above=1,
        ),
        claim(
            ("wd", "full"),
            lambda wd, full: wd.effective_rank_embed / full.effective_rank_embed,
            label="V4",
            statement="Weight decay alone gives a lower rank than with noise",
            measure="effective rank, wd ÷ full, embedding basis",
            control="fully regularised models",
            published=RANK["wd"] / RANK["full"],
            below=1,
            also_fashion=True,
        ),
        claim(
            ("noise", "none"),
            lambda noise, none: 100 * (noise.accuracy - none.accuracy),
            label="V4",
            statement="Noise improves accuracy",
            measure="accuracy, noise minus none, in points",
            control=_UNREGULARISED,
            published=ACCURACY["noise"] - ACCURACY["none"],
            above=0,
        ),
        claim(
            ("full",),
            lambda full: full.seed_similarity,
            label="V5",
            statement="Seeds learn the same interactions",
            measure="Quadratic Form Similarity with the other seeds, full, input basis",
            control="their other classes",
            of_control=lambda full: full.seed_similarity_control,
            above=0.8,
            note="The reproduction study plots its consistency; this measure and its threshold are jaxbil's.",
        ),
        claim(
            ("full",),
            lambda full: 100 * (full.accuracy - full[ACCURACY_WHEN_TRUNCATED]),
            label="V5",
            statement=f"{KEPT} eigenvectors a class keep nearly the full accuracy",
            measure="points of accuracy lost, full, embedding basis",
            control=f"{TOO_FEW} eigenvectors a class",
            of_control=lambda full: 100 * (full.accuracy - full[ACCURACY_WITH_TOO_FEW]),
            below=0.3,
            note="The threshold for “nearly” is jaxbil's.",
        ),
        Claim(
            label="V6",
            statement="Masks from the weights hurt more than random ones",
            measure="accuracy under adversarial masks",
            note="masks.py tests it.",
        ),
        *(
            claim(
                (regime,),
                lambda models: 100 * models.accuracy,
                label="§2.2",
                statement=f"Accuracy is within 2 points of the published one: {regime}",
                measure="test accuracy, %",
                published=published,
                control="the commonest class",
                control_values=[100 * majority],
                above=round(published - 2, 2),
                below=round(published + 2, 2),
            )
            for regime, published in ACCURACY.items()
        ),
    ]


def stroke_margin(models: pd.DataFrame) -> pd.Series:
    return 100 * (models.stroke_share - models.stroke_share_control)


def _claim(
    table: pd.DataFrame,
    config: VisionConfig,
    dataset: str | None,
    regimes: tuple[str, ...],
    per_seed: Callable[..., pd.Series],
    also_fashion: bool = False,
    of_control: Callable[..., pd.Series] | None = None,
    **fields: Any,
) -> Claim:
    """`per_seed` and `of_control` get each regime's rows by seed. `also_fashion`: Figure 1 claims it there too."""
    if absent := [name for name in regimes if name not in config.regimes]:
        return Claim(**{**fields, "note": f"This sweep has no regime named {absent[0]}."})
    rows = table[table["regime"].isin(regimes)]
    if rows.duplicated(["regime", "seed"]).any():
        return Claim(**{**fields, "note": "This sweep has several settings of a regime, and the claim is about one."})
    rows = finished_seeds(rows)
    by_regime = [rows[rows["regime"] == name].set_index("seed") for name in regimes]
    values = per_seed(*by_regime)
    if of_control is not None:
        fields["control_values"] = of_control(*by_regime)

    on_fashion = also_fashion and dataset == "fashion_mnist"
    if on_fashion:
        fields["published"] = None  # only plotted
    data_differences = () if dataset == "mnist" or on_fashion else (NOT_MNIST,)
    paper = VisionConfig().replace(regimes=regimes)
    protocol = Protocol(config, paper, DATA_KEYS, data_differences)
    return protocol.claim(rows, values=values, **fields)
