"""A few words that say what each feature fires on."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxbil.language.circuits.profiles_firings import Activity, Commonest
from jaxbil.language.circuits.record import CircuitAnalysis, TopContexts
from jaxbil.language.circuits.tally_examples import BEFORE

_WORDS = 3
_FEW = 0.25  # a word with less than this share of the first one's firings is left out
_CLEARLY_MORE = 2  # times the firings must be explained by the token before, for the label to name that one


def labels(activity: Activity, spelling: Mapping[int, str]) -> list[str]:
    """Such as "not 62%, never 21%", or "tokens after the 90%". The shares are of the feature's active tokens."""
    result = []
    for on, after in zip(_rows(activity.fires_on), _rows(activity.fires_after), strict=True):
        if after.shares[:_WORDS].sum() > _CLEARLY_MORE * on.shares[:_WORDS].sum():
            result.append(f"tokens after {_listed(after, spelling)}")
        else:
            result.append(_listed(on, spelling))
    return result


def side_labels(analysis: CircuitAnalysis, side: str) -> list[str]:
    """Of the "out" or the "in" features. A run without profiles knows only where they peak."""
    if (profiles := analysis.profiles) is not None:
        described = profiles.outputs if side == "out" else profiles.inputs
        assert described is not None
        return labels(described.activity, profiles.spelling)
    contexts = analysis.contexts_out if side == "out" else analysis.contexts_in
    assert contexts is not None
    return _peak_words(contexts, analysis.words)


def labelled_features(analysis: CircuitAnalysis) -> pd.DataFrame:
    """For features.csv. The run's own table has no such column, so that users can average it."""
    if analysis.profiles is None:
        return analysis.features
    return analysis.features.assign(fires_on=side_labels(analysis, "out"))


def words_of(label: str) -> str:
    """A label without its quotation marks and shares, for a figure.

    >>> words_of("“not” 62%, “,” 21%")
    'not ,'
    """
    return re.sub(r"“(.+?)”(?: \d+%)?,?", r"\1", label).removeprefix("tokens ")


def visible(word: str) -> str:
    """A token without its leading space. White space alone is drawn."""
    word = word.replace("\n", "↵")
    return word.strip() or word.replace(" ", "␣").replace("\t", "⇥") or "∅"


def _rows(commonest: Commonest) -> list[Commonest]:
    return list(map(Commonest, *commonest))


def _listed(commonest: Commonest, spelling: Mapping[int, str]) -> str:
    shares = commonest.shares[:_WORDS].tolist()
    return ", ".join(
        f"“{visible(spelling[token])}” {share:.0%}"
        for token, share in zip(commonest.tokens.tolist(), shares, strict=False)
        if share > _FEW * shares[0]
    )


def _peak_words(contexts: TopContexts, words: np.ndarray) -> list[str]:
    spelt = list(map(visible, words.tolist()))
    result = []
    for peaks in contexts.tokens[..., BEFORE].tolist():
        counts = Counter(spelt[token] for token in peaks if token)
        result.append(", ".join(f"“{word}”" for word, _ in counts.most_common(_WORDS)))
    return result
