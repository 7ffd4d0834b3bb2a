"""The ablations of a run: which features are edited, and which documents they may use."""

import numpy as np
import pandas as pd

from jaxbil.language.circuits import ablation, ablation_moves, edits
from jaxbil.language.circuits.circuit import Circuit
from jaxbil.language.circuits.pipeline import Measurements
from jaxbil.language.circuits.pipeline_text import AnalysedText

_MOST_TOKENS = 8192  # under each edit of one feature
_SEARCHED = 4  # times as many tokens may be searched for more active ones, which is much cheaper
_CONTROLS = 5


def ablate_leading(
    measured: Measurements, circuits: list[Circuit], count: int, text: AnalysedText, progress: bool
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """The effects and the moved tokens of the first `count` features that can be edited, in matching rows."""
    site = measured.site
    most_tokens = _MOST_TOKENS if site.fit is None else _MOST_TOKENS // 2  # a fit has twice the edits
    spare = _spread(text.documents, _SEARCHED * most_tokens / max(1, measured.tally.tokens[0]))
    numbers_by_feature: dict[int, list[int]] = {}
    for circuit in circuits:
        assert circuit.samples is not None
        if len(numbers_by_feature) < count and len(circuit.samples) and edits.can_edit(site, circuit.feature):
            # The sampled active tokens are in random order, so stopping early favours no part of the text.
            sampled = circuit.samples["document"].tolist()
            has_more = measured.features["count"][circuit.feature] > len(sampled)
            numbers_by_feature[circuit.feature] = list(dict.fromkeys(sampled + spare if has_more else sampled))
    if not numbers_by_feature:
        return None, None

    documents = text.pick(set().union(*numbers_by_feature.values()))
    tables = []
    for feature, numbers in numbers_by_feature.items():
        texts = [documents[number] for number in numbers]
        effects = ablation.effects(
            site, feature, texts, pairs=2, scale=0.0, controls=_CONTROLS, progress=progress, most_tokens=most_tokens
        )
        tables.append(effects.assign(feature=feature))
    ablations, next_tokens = ablation_moves.apart(pd.concat(tables, ignore_index=True))
    return ablations, ablations[["feature", "edit"]].join(next_tokens)


def _spread(documents: int, share: float) -> list[int]:
    """The numbers of that share of the documents, in a fixed random order."""
    return np.random.default_rng(0).choice(documents, int(min(share, 1) * documents), replace=False).tolist()
