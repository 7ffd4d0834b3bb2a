"""The report section on edits of the real model."""

from collections.abc import Iterator

import pandas as pd

from jaxbil.language.circuits import ablation
from jaxbil.language.circuits.ablation import ENOUGH_TOKENS
from jaxbil.language.circuits.outputs import STRONGEST_SHARE
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.text.documents import FEWEST_DOCUMENTS
from jaxbil.report.page import Chooser, Element, Section, Table, Text, counted, number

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
_ON_FEATURES = "All are measured on documents in which the feature is active."
_ON_DIRECTIONS = (
    f"All are measured on part of the text. The active tokens are the {STRONGEST_SHARE:.0%} on which the output is "
    "highest before any edit. There, log p is the mean log-probability that the token comes next, or for a difference "
    "of two tokens the difference of theirs. The option --ablations sets how many outputs are edited."
)
_INTERVALS = (
    "A change compares the same tokens before and after the edit. Its interval takes whole documents as the "
    "independent samples, and one that includes zero shows no clear effect."
)
# Each measure's title and decimals. A loss moves by thousandths.
_MEASURES = {
    "activation": ("Mean activation", 3),
    "log_probability": ("log p", 3),
    "loss_active": ("Loss where active", 4),
    "loss_elsewhere": ("Loss elsewhere", 4),
}
_TOO_FEW = "too few documents"


def ablation_section(analysis: CircuitAnalysis) -> Section:
    table = analysis.ablations
    assert table is not None
    edits = _FITTED if (table["edit"] == ablation.WHOLE_FIT).any() else _EXACT
    places = _ON_DIRECTIONS if analysis.has_directions else _ON_FEATURES
    kind = "Output" if analysis.has_directions else "Feature"
    if analysis.next_tokens is None:
        return Section("Ablations", f"{edits} {places}", [_means(analysis, table, kind)])

    parts: list[Element] = []
    next_tokens = {}
    for feature, rows in table.join(ablation.without_next_tokens(analysis.next_tokens)[1]).groupby(
        "feature", sort=False
    ):
        name = analysis.name(feature)
        parts.append(Text(f"{kind} {name} {_evidence(rows.iloc[0])}"))
        for edit, edited, controls in _edits(rows):
            parts.append(_changes(edit, rows.iloc[0], edited, controls))
            next_tokens[f"{name}, without {edit}"] = _next_tokens(edited, controls)
    panels: dict[tuple[int, ...], list[Element]] = {(place,): panel for place, panel in enumerate(next_tokens.values())}
    parts.append(Chooser({"Next tokens that moved most for": list(next_tokens)}, panels))
    return Section("Ablations", f"{edits} {places} {_INTERVALS}", parts)


def _has_intervals(table: pd.DataFrame) -> bool:
    """A stored run may have the means alone."""
    return "active_documents" in table


def _means(analysis: CircuitAnalysis, table: pd.DataFrame, kind: str) -> Table:
    titles = {column: title for column, (title, _) in _MEASURES.items() if column in table}
    lines = []
    for (feature, edit), rows in table.groupby(["feature", "edit"], sort=False):
        about = {kind: analysis.name(feature), "Active tokens": rows["active_tokens"].iloc[0], "Edit": edit}
        lines.append({**about, **{title: span(rows[column]) for column, title in titles.items()}})
    return Table(pd.DataFrame(lines))


def _edits(rows: pd.DataFrame) -> Iterator[tuple[str, pd.Series, pd.DataFrame]]:
    """Each edit of one feature: its name, its row and its controls' rows."""
    for edit, control in ablation.CONTROL_OF.items():
        for _, edited in rows[rows["edit"] == edit].iterrows():
            yield edit, edited, rows[rows["edit"] == control]


def _evidence(row: pd.Series) -> str:
    sentence = f"is active on {counted(row.active_tokens, 'token')} in {counted(row.active_documents, 'document')}."
    if row.active_documents < FEWEST_DOCUMENTS:
        return f"{sentence} That is too few for an interval, which needs {FEWEST_DOCUMENTS} documents."
    if row.active_tokens < ENOUGH_TOKENS:
        return f"{sentence} The text or the limit on work ran out before the {ENOUGH_TOKENS} tokens that were sought."
    return sentence


def _changes(edit: str, unedited: pd.Series, edited: pd.Series, controls: pd.DataFrame) -> Table:
    lines = []
    for measure, (title, digits) in _MEASURES.items():
        if pd.isna(unedited.get(measure)):
            continue
        change = ablation.change_columns(measure)[0]
        signed = f"+.{digits}f"
        lines.append(
            {
                f"Without {edit}": title,
                "Before": number(unedited[measure]),
                "Change": number(edited[change], signed),
                "95% interval": _interval(edited, measure, signed),
                "Random controls": span(controls[change], signed),
            }
        )
    return Table(pd.DataFrame(lines))


def _interval(row: pd.Series, measure: str, spec: str) -> str:
    _, low, high = row[ablation.change_columns(measure)]
    return _TOO_FEW if pd.isna(low) else f"{low:{spec}} to {high:{spec}}"


def _next_tokens(edited: pd.Series, controls: pd.DataFrame) -> list[Element]:
    lines = []
    for place in (place for way in ablation.WAYS for place in ablation.places(way)):
        token, before, after = (edited[f"{place}_{field}"] for field in ablation.NextToken._fields)
        if pd.notna(before):
            lines.append(
                {
                    "Next token": _visible(token),
                    "Before": f"{before:.2%}",
                    "After": f"{after:.2%}",
                    "Change, points": f"{100 * (after - before):+.2f}",
                    "Random controls": span(100 * (controls[f"{place}_after"] - before), "+.2f"),
                }
            )
    if not lines:
        return [Text("The edit moves the probability of no next token.")]
    about = (
        "These are mean probabilities on the active tokens. The tokens were chosen for moving most under the edit, so "
        f"compare its largest move, {100 * edited[ablation.LARGEST_MOVE]:.2f} percentage points, with each control's "
        f"largest move of any token: {span(100 * controls[ablation.LARGEST_MOVE], '.2f')}."
    )
    return [Table(pd.DataFrame(lines)), Text(about)]


def _visible(token: str) -> str:
    """A page would fold the spaces and line breaks that tell tokens apart."""
    marked = token.replace("\n", "↵").replace("  ", "␣␣")
    return f"“{''.join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in marked)}”"


def effect_sentence(ablations: pd.DataFrame) -> str:
    is_token = "log_probability" in ablations and ablations["log_probability"].notna().any()
    measure = "log_probability" if is_token else "loss_active"
    by_edit = ablations.set_index("edit")
    changes = by_edit[measure] - by_edit[measure][ablation.NO_EDIT]
    first = ablations.iloc[0]
    documents = counted(first.active_documents, "document") if _has_intervals(ablations) else "a few documents"

    def change(edit: str) -> str:
        notes = [f"random controls: {span(changes[[ablation.CONTROL_OF[edit]]], '+.3f')}"]
        if _has_intervals(ablations):
            notes.insert(0, f"95% interval: {_interval(by_edit.loc[edit], measure, '+.3f')}")
        return f"{number(changes[edit], '+.3f')} ({'; '.join(notes)})"

    return (
        f"On the {first.active_tokens:,} tokens where it is highest in {documents}, removing the "
        f"fitted output from the real model changes {'its log-probability' if is_token else 'the loss'} by "
        f"{change(ablation.WHOLE_FIT)}, and removing the two eigenpairs alone by {change(ablation.EIGENPAIRS)}."
    )


def span(values: pd.Series, spec: str = ".3f") -> str:
    low = number(values.min(), spec)
    high = number(values.max(), spec)
    return low if low == high else f"{low} to {high}"
