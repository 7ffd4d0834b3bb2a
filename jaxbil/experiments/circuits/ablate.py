"""The ablations of a run: which features are edited, and on which documents."""

import pandas as pd

from jaxbil.analysis.circuits import causal, edits
from jaxbil.analysis.circuits.circuit import Circuit
from jaxbil.experiments.circuits.measure import Measurements
from jaxbil.experiments.circuits.text import AnalysedText

_ABLATED_TOKENS = 4096
_CONTROLS = 5


def ablate_leading(
    measured: Measurements, circuits: list[Circuit], count: int, text: AnalysedText, progress: bool
) -> pd.DataFrame | None:
    """Of the first `count` features that can be edited, each on some documents in which it is active."""
    site = measured.site
    most_documents = max(1, _ABLATED_TOKENS // site.context)
    if site.fit is not None:  # its context may be far longer than the documents, and it has twice the edits
        mean_length = max(1, measured.tally.tokens[0] / text.documents)
        most_documents = max(1, int(_ABLATED_TOKENS / 2 / mean_length))
    numbers_by_feature: dict[int, list[int]] = {}
    for circuit in circuits:
        assert circuit.samples is not None
        if len(numbers_by_feature) < count and len(circuit.samples) and edits.can_edit(site, circuit.feature):
            numbers_by_feature[circuit.feature] = sorted(circuit.samples["document"].unique()[:most_documents])
    if not numbers_by_feature:
        return None

    documents = text.pick(set().union(*numbers_by_feature.values()))
    tables = []
    for feature, numbers in numbers_by_feature.items():
        texts = [documents[number] for number in numbers]
        effects = causal.effects(site, feature, texts, pairs=2, scale=0.0, controls=_CONTROLS, progress=progress)
        tables.append(effects.assign(feature=feature))
    return pd.concat(tables, ignore_index=True)
