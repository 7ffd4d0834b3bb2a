"""The report section on edits of the real model."""

from collections.abc import Iterator

import pandas as pd

from jaxbil.language.circuits import ablation, attributed
from jaxbil.language.circuits.ablation import ENOUGH_TOKENS
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.outputs import STRONGEST_SHARE
from jaxbil.language.circuits.positions import ALL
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
_OF_A_VIEW = (
    "The pairs are those of the best view, with the weights that suit the fit's text, and without the part of their "
    "term that a linear map has."
)
_ON_FEATURES = "All are measured on documents in which the feature is active."
_ON_DIRECTIONS = (
    "An edit acts on every token, and is measured on part of the text, at the positions that count. Where all do, it "
    f"is measured at the {STRONGEST_SHARE:.0%} on which the output is highest before any edit. The option --ablations "
    "sets how many outputs are edited."
)
_INTERVALS = (
    "A change compares the same tokens before and after the edit. Its interval takes whole documents as the "
    "independent samples, and one that includes zero shows no clear effect."
)
# Each measure's title and decimals. A loss moves by thousandths.
_MEASURES = {
    "activation": ("Mean activation", 3),
    "log_probability": ("Log-probability", 3),
    "loss_active": ("Loss where active", 4),
    "loss_elsewhere": ("Loss elsewhere", 4),
}
_OF_DIRECTIONS = {"activation": "Mean output", "loss_active": "Loss at those positions"}  # which are never inactive
_LEAST_MOVE = 1e-4  # of a probability. A smaller one would be printed as zero
_TOO_FEW = "too few documents"


def about_edits(analysis: CircuitAnalysis) -> str:
    table = analysis.ablations
    assert table is not None
    sentences = [_FITTED if (table["edit"] == ablation.WHOLE_FIT).any() else _EXACT]
    if analysis.has_directions and analysis.has_shares:
        sentences.append(_OF_A_VIEW)
    sentences.append(_ON_DIRECTIONS if analysis.has_directions else _ON_FEATURES)
    return " ".join(sentences if analysis.next_tokens is None else [*sentences, _INTERVALS])


def ablation_section(analysis: CircuitAnalysis) -> Section:
    """For an SAE's features."""
    assert analysis.ablations is not None
    features = analysis.ablations["feature"].unique().tolist()
    return Section("Ablations", about_edits(analysis), _parts(analysis, features))


def of_a_direction(analysis: CircuitAnalysis, feature: int) -> list[Element]:
    """Empty if it was not edited."""
    if analysis.ablations is None or feature not in set(analysis.ablations["feature"]):
        return []
    return [*_on_templates(analysis, feature), *_parts(analysis, [feature])]


def _parts(analysis: CircuitAnalysis, features: list[int]) -> list[Element]:
    assert analysis.ablations is not None
    table = analysis.ablations[analysis.ablations["feature"].isin(features)]
    if analysis.next_tokens is None:
        return [_means(analysis, table)]

    parts: list[Element] = []
    next_tokens = {}
    table = table.join(ablation.without_next_tokens(analysis.next_tokens)[1])
    for feature, rows in table.groupby("feature", sort=False):
        name = analysis.name(feature)
        parts.append(Text(_evidence(analysis, name, rows.iloc[0])))
        for edit, edited, controls in _edits(rows):
            parts.append(_changes(edit, _titles(analysis, feature), rows.iloc[0], edited, controls))
            next_tokens[f"{name}, without {edit}"] = _next_tokens(edited, controls)
    panels: dict[tuple[int, ...], list[Element]] = {(place,): panel for place, panel in enumerate(next_tokens.values())}
    return [*parts, Chooser({"Next tokens that moved most for": list(next_tokens)}, panels)]


def _template_rows(analysis: CircuitAnalysis, feature: int) -> dict[str, pd.DataFrame]:
    """By measure, the edit's row and then its controls'."""
    if (table := analysis.templates) is None:
        return {}
    return dict(iter(table[table["feature"] == feature].groupby("measure", sort=False)))


def _on_templates(analysis: CircuitAnalysis, feature: int) -> list[Element]:
    lines = []
    for measure, rows in _template_rows(analysis, feature).items():
        edit = rows.iloc[0]
        lines.append(
            {
                "Without eigenpairs": f"The slots' effect on the {measure}",
                "Before": number(edit.effect),
                "Left": number(edit.left, ".0%"),
                "95% interval": "too few templates" if pd.isna(edit.low) else f"{edit.low:z.0%} to {edit.high:z.0%}",
                "Random controls": span(rows["left"][1:], ".0%"),
            }
        )
    if not lines:
        return []
    about = (
        f"The first table is measured on {_templates(edit)}, and the others on the text. The output is summed over "
        "each prompt. What is left of the effect on the answer comes from other pairs, neurons or layers."
    )
    return [Text(about), Table(pd.DataFrame(lines))]


def _templates(row: pd.Series) -> str:
    return f"the attribution's {counted(row.templates, 'held-out template' if row.held_out else 'template')}"


def _titles(analysis: CircuitAnalysis, feature: int) -> dict[str, str]:
    """By measure."""
    titles = {measure: title for measure, (title, _) in _MEASURES.items()}
    if not analysis.has_directions:
        return titles
    odds = {"log_probability": "Log-odds"} if len(analysis.tokens_of(feature)) > 1 else {}
    return {**titles, **_OF_DIRECTIONS, **odds}


def _has_intervals(table: pd.DataFrame) -> bool:
    """A stored run may have the means alone."""
    return "active_documents" in table


def _means(analysis: CircuitAnalysis, table: pd.DataFrame) -> Table:
    kind = "Output" if analysis.has_directions else "Feature"
    lines = []
    for (feature, edit), rows in table.groupby(["feature", "edit"], sort=False):
        about = {kind: analysis.name(feature), "Active tokens": rows["active_tokens"].iloc[0], "Edit": edit}
        means = {title: span(rows[column]) for column, title in _titles(analysis, feature).items() if column in rows}
        lines.append({**about, **means})
    return Table(pd.DataFrame(lines))


def _edits(rows: pd.DataFrame) -> Iterator[tuple[str, pd.Series, pd.DataFrame]]:
    """Each edit of one feature: its name, its row and its controls' rows."""
    for edit, control in ablation.CONTROL_OF.items():
        for _, edited in rows[rows["edit"] == edit].iterrows():
            yield edit, edited, rows[rows["edit"] == control]


def _evidence(analysis: CircuitAnalysis, name: str, row: pd.Series) -> str:
    start = "On the text, the edits are measured on" if analysis.has_directions else f"Feature {name} is active on"
    sentence = f"{start} {counted(row.active_tokens, 'token')} in {counted(row.active_documents, 'document')}."
    if row.active_documents < FEWEST_DOCUMENTS:
        return f"{sentence} That is too few for an interval, which needs {FEWEST_DOCUMENTS} documents."
    if row.active_tokens < ENOUGH_TOKENS and not analysis.has_directions:
        return f"{sentence} The text or the limit on work ran out before the {ENOUGH_TOKENS} tokens that were sought."
    return sentence


def _changes(
    edit: str, titles: dict[str, str], unedited: pd.Series, edited: pd.Series, controls: pd.DataFrame
) -> Table:
    lines = []
    for measure, (_, digits) in _MEASURES.items():
        if pd.isna(unedited.get(measure)):
            continue
        change = ablation.change_columns(measure)[0]
        signed = f"+.{digits}f"
        lines.append(
            {
                f"Without {edit}": titles[measure],
                "Before": number(unedited[measure]),
                "Change": number(edited[change], signed),
                "95% interval": _interval(edited, measure, signed),
                "Random controls": span(controls[change], signed),
            }
        )
    return Table(pd.DataFrame(lines))


def _interval(row: pd.Series, measure: str, spec: str) -> str:
    _, low, high = row[ablation.change_columns(measure)]
    return _TOO_FEW if pd.isna(low) else f"{number(low, spec)} to {number(high, spec)}"


def _next_tokens(edited: pd.Series, controls: pd.DataFrame) -> list[Element]:
    lines = []
    for place in (place for way in ablation.WAYS for place in ablation.places(way)):
        token, before, after = (edited[f"{place}_{field}"] for field in ablation.NextToken._fields)
        if abs(after - before) >= _LEAST_MOVE:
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
        return [
            Text(f"The edit moves no next token's probability by as much as {100 * _LEAST_MOVE:g} percentage points.")
        ]
    about = (
        f"These are mean probabilities where the edit is measured. Moves below {100 * _LEAST_MOVE:g} points are not "
        "listed. The tokens were chosen for moving most under the edit, so "
        f"compare its largest move, {100 * edited[ablation.LARGEST_MOVE]:.2f} percentage points, with each control's "
        f"largest move of any token: {span(100 * controls[ablation.LARGEST_MOVE], '.2f')}."
    )
    return [Table(pd.DataFrame(lines)), Text(about)]


def _visible(token: str) -> str:
    """A page would fold the spaces and line breaks that tell tokens apart."""
    marked = token.replace("\n", "↵").replace("  ", "␣␣")
    return f"“{''.join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in marked)}”"


def effect_paragraphs(analysis: CircuitAnalysis, feature: int) -> list[str]:
    """What the real model does without a direction's two leading pairs, on templates and on text, where measured."""
    paragraphs = []
    if by_measure := _template_rows(analysis, feature):
        output, answer = (_left(by_measure[measure]) for measure in (attributed.OUTPUT, attributed.ANSWER))
        rows = by_measure[attributed.ANSWER]
        edit = rows.iloc[0]
        matters = edit.left < 1 and _is_clear(edit.left - 1, edit.low - 1, edit.high - 1, rows["left"][1:] - 1)
        paragraphs.append(
            f"The answer {'rests in part on' if matters else 'does not clearly need'} these pairs. "
            f"On {_templates(by_measure[attributed.OUTPUT].iloc[0])}, the real model without them keeps "
            f"{output} of the slots' effect on this output, and {answer} of that on the answer."
        )
    if (table := analysis.ablations) is not None:
        table = table[(table["feature"] == feature) & (table["active_tokens"] >= FEWEST_TOKENS)]
        paragraphs += [_on_text(analysis, feature, table)] if len(table) else []
    return list(filter(None, paragraphs))


def _left(rows: pd.DataFrame) -> str:
    edit = rows.iloc[0]
    interval = "" if pd.isna(edit.low) else f"95% interval: {edit.low:z.0%} to {edit.high:z.0%}; "
    return f"{number(edit.left, '.0%')} ({interval}random pairs: {span(rows['left'][1:], '.0%')})"


def _is_clear(change: float, low: float, high: float, controls: pd.Series) -> bool:
    """Whether it is larger than every control's, and any interval leaves out zero."""
    return bool(abs(change) > controls.abs().max() and not low <= 0 <= high)


def _on_text(analysis: CircuitAnalysis, feature: int, ablations: pd.DataFrame) -> str:
    is_token = "log_probability" in ablations and ablations["log_probability"].notna().any()
    measure = "log_probability" if is_token else "loss_active"
    by_edit = ablations.set_index("edit")
    changes = by_edit[measure] - by_edit[measure][ablation.NO_EDIT]
    if changes.isna().all():  # a document's last token has no loss
        return ""
    first = ablations.iloc[0]
    documents = counted(first.active_documents, "document") if _has_intervals(ablations) else "a few documents"
    tokens = (
        "tokens where the output is highest" if analysis.positions_of(feature) == ALL else "of the tokens that count"
    )

    def change(edit: str) -> str:
        notes = [f"random controls: {span(changes[[ablation.CONTROL_OF[edit]]], '+.3f')}"]
        if _has_intervals(ablations):
            notes.insert(0, f"95% interval: {_interval(by_edit.loc[edit], measure, '+.3f')}")
        return f"{number(changes[edit], '+.3f')} ({'; '.join(notes)})"

    def is_clear(edit: str) -> bool:
        low, high = by_edit.loc[edit].reindex(ablation.change_columns(measure)[1:])
        return _is_clear(changes[edit], low, high, changes[[ablation.CONTROL_OF[edit]]])

    if is_clear(ablation.EIGENPAIRS):
        verdict = "On the text, removing the two pairs from the real model has a clear effect."
    elif is_clear(ablation.WHOLE_FIT):
        verdict = "On the text, removing the two pairs from the real model has no clear effect on average."
    else:
        verdict = (
            "The test on the text cannot tell whether the pairs matter, since not even the whole fitted output has a "
            "clear effect on average. The text may be too little, or rises and falls may cancel."
        )
    return (
        f"{verdict} On {first.active_tokens:,} {tokens}, in {documents}, removing the pairs changes the mean "
        f"{_titles(analysis, feature)[measure].lower() if is_token else 'loss'} by {change(ablation.EIGENPAIRS)}. "
        f"Removing the whole fitted output changes it by {change(ablation.WHOLE_FIT)}."
    )


def span(values: pd.Series, spec: str = ".3f") -> str:
    low = number(values.min(), spec)
    high = number(values.max(), spec)
    return low if low == high else f"{low} to {high}"
