"""The report section on edits of the real model."""

import pandas as pd

from jaxbil.analysis.circuits import causal
from jaxbil.analysis.circuits.outputs import STRONGEST_SHARE
from jaxbil.experiments.circuits.record import CircuitAnalysis
from jaxbil.report.parts import Section, Table, number

_EXACT = (
    "The top two eigenpairs are removed from the weights, along the feature's decoder. The controls subtract the same "
    "eigenvalues in random directions; their range is given."
)
_FITTED = (
    "The real model runs with a term subtracted from its MLP's output, along the output's own direction. For "
    "“eigenpairs” that is the top two eigenpairs' term, and the “random” controls subtract an equally large term of "
    "random input directions. For “whole fit” it is all that the fit says of the output, and the controls write the "
    "same amounts in random directions. Each term's mean is kept, and the controls' range is given."
)
_ON_FEATURES = "All are measured on some documents in which the feature is active."
_ON_DIRECTIONS = (
    f"All are measured on a few documents. The active tokens are the {STRONGEST_SHARE:.0%} on which the output is "
    "highest before any edit. There, log p is the mean log-probability that the token comes next, or for a difference "
    "of two tokens the difference of theirs. The option --ablations sets how many outputs are edited."
)
_COLUMNS = {
    "activation": "Mean activation",
    "log_probability": "log p",
    "loss_active": "Loss where active",
    "loss_elsewhere": "Loss elsewhere",
}


def ablation_section(analysis: CircuitAnalysis) -> Section:
    table = analysis.ablations
    assert table is not None
    edits = _FITTED if (table["edit"] == causal.WHOLE_FIT).any() else _EXACT
    places = _ON_FEATURES if analysis.ends is None else _ON_DIRECTIONS
    kind = "Feature" if analysis.ends is None else "Output"
    lines = []
    for (feature, edit), rows in table.groupby(["feature", "edit"], sort=False):
        about = {kind: analysis.name(feature), "Active tokens": rows["active_tokens"].iloc[0], "Edit": edit}
        lines.append({**about, **{title: span(rows[column]) for column, title in _COLUMNS.items() if column in rows}})
    return Section("Ablations", f"{edits} {places}", [Table(pd.DataFrame(lines))])


def effect_sentence(ablations: pd.DataFrame) -> str:
    is_token = "log_probability" in ablations and ablations["log_probability"].notna().any()
    values = ablations.set_index("edit")["log_probability" if is_token else "loss_active"]
    changes = values - values[causal.NO_EDIT]

    def change(edit: str) -> str:
        controls = span(changes[[causal.CONTROL_OF[edit]]], "+.3f")
        return f"{number(changes[edit], '+.3f')} (random controls: {controls})"

    return (
        f"On the {ablations['active_tokens'].iloc[0]:,} tokens where it is highest in a few documents, removing the "
        f"fitted output from the real model changes {'its log-probability' if is_token else 'the loss'} by "
        f"{change(causal.WHOLE_FIT)}, and removing the two eigenpairs alone by {change(causal.EIGENPAIRS)}."
    )


def span(values: pd.Series, spec: str = ".3f") -> str:
    low = number(values.min(), spec)
    high = number(values.max(), spec)
    return low if low == high else f"{low} to {high}"
