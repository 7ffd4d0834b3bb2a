"""What a page says of whether eigenvectors are made of their class's strokes, and of whether noise causes that."""

import math

import pandas as pd

from jaxbil.classifiers.analyses.eigenvectors import STROKES
from jaxbil.classifiers.studies.config import AXES
from jaxbil.classifiers.studies.vision.claims import STROKE_MARGIN, stroke_margin
from jaxbil.classifiers.studies.vision.page_parts import finished_models, trained_here
from jaxbil.report.page import Section, Table, counted, number, spread
from jaxbil.study.runs import Runs

_MOST_BY_CHANCE = 0.5


def finding(runs: Runs, regime: str) -> str:
    """Whether noise makes strokes, with the numbers. Without a pair of regimes to tell, those of `regime` alone."""
    if not _is_measured(runs):
        return ""
    twins = _twins_without_noise(runs)
    if not twins:
        untold = "This run cannot tell whether noise makes strokes, for want of two regimes that differ only in noise. "
        return untold * trained_here(runs) + _shares(runs, [regime])

    shown = [
        noisy
        for noisy, clean in twins.items()
        if _have_strokes(runs, noisy).all() and not _have_strokes(runs, clean).any()
    ]
    noisy = (shown or list(twins))[-1]
    if len(shown) == len(twins):
        verdict = "Noise makes strokes: with it, the eigenvectors are made of parts of their class's images."
    elif shown:
        verdict = f"Noise makes strokes in {len(shown)} of the {len(twins)} regimes in which it can be tested."
    elif _have_strokes(runs, twins[noisy]).any():
        verdict = "This run does not show that noise makes strokes, since they occur without it."
    else:
        seeds = _have_strokes(runs, noisy)
        verdict = (
            f"This run does not show that noise makes strokes: in “{noisy}”, {seeds.sum()} of "
            f"{counted(len(seeds), 'model')} had the {STROKE_MARGIN} points over the control that count as strokes."
        )
    return f"{verdict} {_shares(runs, [noisy, twins[noisy]])}"


def sections(runs: Runs) -> list[Section]:
    if not (_is_measured(runs) and trained_here(runs)):
        return []
    about = (
        f"A class's strokes are the {STROKES} patterns that best describe its test images. The table gives the share "
        "of the class's top positive eigenvector that they rebuild, as a mean over classes. Another class's patterns "
        "are the control, since they rebuild a smooth blob just as well. A model has strokes if the first share is "
        f"over {STROKE_MARGIN} points above the second. Noise makes them if every model of a regime with noise has "
        "them, and none that was trained alike without it."
    )
    rows = pd.DataFrame(
        {
            "Regime": regime,
            "Noise": f"{models['noise'].iloc[0]:g}",
            "Weight decay": f"{models['weight_decay'].iloc[0]:g}",
            "Own class, %": spread(100 * models["stroke_share"], 1),
            "Another class, %": spread(100 * models["stroke_share_control"], 1),
            "Models with strokes": f"{_have_strokes(runs, regime).sum()} of {len(models)}",
        }
        for regime, models in runs.table[~runs.table["diverged"]].groupby("regime", sort=False)
    )
    return [Section("Strokes", about, [Table(rows)])]


def _chance(runs: Runs) -> float:
    return STROKES / math.prod(runs.results["data"]["image_shape"])


def _is_measured(runs: Runs) -> bool:
    """A stored run may lack the measure, and in very small images the strokes span nearly everything."""
    return "stroke_share" in runs.table and _chance(runs) <= _MOST_BY_CHANCE


def _twins_without_noise(runs: Runs) -> dict[str, str]:
    """For each regime with noise, by rising noise, one that differs from it only in having none."""
    if not trained_here(runs):
        return {}
    regimes = runs.table[~runs.table["diverged"]].drop_duplicates("regime").sort_values("noise", kind="stable")
    is_noisy = regimes["noise"] > 0
    pairs = regimes[is_noisy].merge(regimes[~is_noisy], on=[key for key in AXES if key != "noise" and key in regimes])
    return dict(zip(pairs["regime_x"], pairs["regime_y"], strict=True))


def _have_strokes(runs: Runs, regime: str) -> pd.Series:
    return stroke_margin(finished_models(runs, regime)) > STROKE_MARGIN


def _shares(runs: Runs, regimes: list[str]) -> str:
    """Of one regime, or of one with noise and its twin."""
    own, other = (
        [number(finished_models(runs, regime)[column].mean(), ".0%") for regime in regimes]
        for column in ("stroke_share", "stroke_share_control")
    )
    where = f" in “{regimes[0]}”" * trained_here(runs)
    if len(regimes) > 1:
        where += f", and {own[1]} in “{regimes[1]}”, which is the same without noise"
    return (
        f"The {STROKES} patterns that best describe a class's test images rebuild {own[0]} of its top positive "
        f"eigenvector{where}. Another class's patterns rebuild {' and '.join(other)}, and any {STROKES} rebuild "
        f"{_chance(runs):.0%} of a random picture."
    )
