"""The report on tokens, neurons and other directions: a section for each, with one answer to each question."""

import re

import numpy as np
import pandas as pd

from jaxbil.language.circuits import columns
from jaxbil.language.circuits.columns import R_FIT, R_LINEAR, RANDOM, WEIGHTS, r_column, ranks_in, share_column
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.pages import ablations, verdict
from jaxbil.language.circuits.pages.checks import faithfulness_section, fit_note, is_exact
from jaxbil.language.circuits.pages.features import circuit_pictures, explorer_section
from jaxbil.language.circuits.positions import ALL, LIKELY, LIKELY_SHARE
from jaxbil.language.circuits.record import ENDS, FIRST_EIGENVECTOR, MOST_OUTPUTS, CircuitAnalysis
from jaxbil.language.circuits.shares import views_in_order
from jaxbil.report.page import (
    BothEnds,
    Card,
    Chooser,
    Element,
    End,
    Link,
    Passage,
    Section,
    Table,
    Text,
    number,
    percent,
)

_WORDS = 8
_IN_THE_OPENING = 2
_WORTH_NAMING, _SPREAD = 0.02, 0.25  # of an eigenvector: one neuron's share, and that of all the named ones

_VIEWS = {
    columns.REFINED: "Refined, with text",
    columns.WHITENED: "Whitened, with text",
    WEIGHTS: "From the weights alone",
    RANDOM: "Random pairs, the control",
}
_ABOUT_VIEWS = {
    columns.REFINED: "These vectors use data: gradient steps on the fit's text moved them to predict the real MLP. "
    "The most useful comes first, whatever the size of its λ.",
    columns.WHITENED: "These vectors use data: they weigh each direction by how much it varies in the fit's text.",
    WEIGHTS: "These are the form's own eigenvectors, which treat all input directions alike.",
}
_FURTHER_OUTPUTS = (
    f" The explorer and features.csv have those after these {MOST_OUTPUTS}. To read the whitened or refined pairs of "
    "one of those, give it earlier."
)
_OF_A_NEURON = "This output is all that the MLP writes in that neuron's direction, so other neurons add to it."
_HOW_TO_READ = (
    "An output is the dot product of the MLP's output with one direction. For a token, that is its direct effect on "
    "the logit, before the final norm divides by the stream's size. For a neuron, it is all that the MLP writes in "
    "that neuron's direction."
)
_ABOUT_SHARES = (
    "A lone token's direction lacks the part that all common words have. The nonlinear share is the part of the "
    "variance that the best linear map leaves which some pairs explain. The vectors come from all positions of the "
    "fit's text, and the share and r from other documents. Where only some positions count, the linear map and the "
    "pairs' weights are fitted again at those, and each document is scored with a fit that has not seen it. Intervals "
    "take whole documents as the independent samples."
)
_TERMS = (
    "A pair is an eigenvector v of the MLP's input and its eigenvalue λ. It adds λ times the square of the distance "
    "along v from the mean input of the fit's text. Two pairs of opposite sign make a product of two directions.",
    "Each panel shows both ends of one quantity. First come the tokens on which it lies farthest out on average, among "
    f"those seen {FEWEST_TOKENS} times or more, and then the farthest passages. The MLP reads the marked token, and "
    "writes towards the one that follows it.",
)


def direction_opening(analysis: CircuitAnalysis) -> list[str]:
    """The verdicts come first."""
    features = analysis.features["feature"]
    if len(features) > _IN_THE_OPENING and analysis.has_shares:
        return [verdict.tally_of_verdicts(analysis.features)]
    return [text for feature in features[:_IN_THE_OPENING] for text in findings(analysis, feature)]


def findings(analysis: CircuitAnalysis, feature: int) -> list[str]:
    """The verdict, and then what removing the pairs does."""
    return [verdict.finding(analysis, feature), *ablations.effect_paragraphs(analysis, feature)]


def direction_sections(analysis: CircuitAnalysis, row: pd.Series) -> list[Section]:
    described = analysis.features["feature"][:MOST_OUTPUTS].tolist()
    # It has what these sections lack: the further outputs, and the input features. It then owns the addresses out-N.
    has_explorer = len(analysis.features) > MOST_OUTPUTS or analysis.contexts_in is not None
    anchors = [f"{'output' if has_explorer else 'out'}-{feature}" for feature in described]
    sections = []
    if len(described) > _IN_THE_OPENING:
        table = overview(analysis).head(MOST_OUTPUTS)
        table["Output"] = list(map(Link, table["Output"], anchors))
        rest = _FURTHER_OUTPUTS * (len(analysis.features) > MOST_OUTPUTS)
        sections.append(Section("All outputs", f"Each leads to its own section.{rest}", [Table(table)]))
    for feature, anchor in zip(described, anchors, strict=True):
        found = findings(analysis, feature) if len(described) > _IN_THE_OPENING else []
        found += [_OF_A_NEURON] if re.fullmatch(r"neuron \d+\.\d+", analysis.name(feature)) else []
        text = " ".join([*found, _about_positions(analysis, feature)])
        sections.append(Section(analysis.name(feature), text, _cards(analysis, feature, anchor, row)))
    if has_explorer:
        sections.append(explorer_section(analysis, row, anchors))
    if len(analysis.inputs) or len(analysis.directions):
        about = "The input features and the directions that you gave, on the top two eigenvectors of the weights."
        sections.append(Section("Circuits", about, [circuit_pictures(analysis, row)]))
    terms = [*_TERMS, *[_ABOUT_SHARES] * analysis.has_shares, fit_note(row)]
    terms += [] if analysis.ablations is None else [ablations.about_edits(analysis)]
    sections.append(Section("How to read this page", _HOW_TO_READ, list(map(Text, terms))))
    return [*sections, faithfulness_section(row, transcoder=False)]


def overview(analysis: CircuitAnalysis) -> pd.DataFrame:
    """A row of text for each output."""
    features = analysis.features
    table = pd.DataFrame(
        {"Output": features["label"], "Linear r": features.get(columns.R_BEST_LINEAR, features[R_LINEAR]).map(number)}
    )
    if not analysis.has_shares:
        by_rank = {f"Rank {rank}": features[r_column(rank)].map(number) for rank in ranks_in(features)}
        return table.assign(**by_rank, **{"Whole fit": features[R_FIT].map(number)})
    cells = {
        "With two pairs": features[columns.R_BEST].map(number),
        "Nonlinear share": features[share_column(2)].map(percent),
        "95% interval": features.apply(verdict.interval, axis=1),
        "Random pairs": features[share_column(2, RANDOM)].map(percent),
        "Best view": features.apply(lambda scores: views_in_order(scores)[0], axis=1),
    }
    return table.assign(**cells)


def _about_positions(analysis: CircuitAnalysis, feature: int) -> str:
    kind = analysis.positions_of(feature)
    opening = "Scores, passages and ablations count"
    if kind == ALL:
        return "Scores and passages count every position, and ablations those on which the output is highest."
    if analysis.positions is None or kind != LIKELY:
        return f"{opening} only the last token of each document."
    floor = np.exp(analysis.positions["least_log_p"][feature])
    tokens = " or ".join(analysis.tokens_of(feature))
    return (
        f"{opening} the {LIKELY_SHARE:.0%} or so of the positions at which the model most expects {tokens} next, with "
        f"a probability of {100 * floor:.2g}% or more. --positions all counts every position."
    )


def _cards(analysis: CircuitAnalysis, feature: int, anchor: str, row: pd.Series) -> list[Element]:
    cards: list[Element] = [Card(anchor, "How much the pairs explain", _scores(analysis, feature, row))]
    if not analysis.features["count"][feature]:
        return cards
    cards.append(Card(f"{anchor}-eigenvectors", "What the pairs read", [_eigenvectors(analysis, feature)]))
    ends = [_both_ends(analysis, feature, "", signal) for signal in range(FIRST_EIGENVECTOR)]
    cards.append(
        Card(f"{anchor}-highest", "Where the output is highest and lowest", [*_logits(analysis, feature), *ends])
    )
    if parts := ablations.of_a_direction(analysis, feature):
        cards.append(Card(f"{anchor}-ablation", "What the model does without them", parts))
    return cards


def _scores(analysis: CircuitAnalysis, feature: int, row: pd.Series) -> list[Element]:
    if not analysis.has_shares:
        about = "Pearson's r with the real MLP, for that many eigenpairs of the weights and a linear term."
        return [Text(about), Table(overview(analysis).iloc[[feature], 1:])]
    scores = analysis.features.iloc[feature]
    lines = [
        {
            "Pairs": _VIEWS[view],
            **{str(rank): percent(scores[share_column(rank, view)]) for rank in ranks_in(analysis.features)},
        }
        for view in [*views_in_order(scores), RANDOM]
    ]
    about = "This is the nonlinear share for each number of pairs. The view that does best with two comes first. "
    if is_exact(row):
        about += "The weights alone are the papers' measure of a bilinear MLP, and all their pairs explain everything."
    else:
        about += f"The whole fit has {percent(scores[columns.SHARE_FIT])}."
    return [Text(about), Table(pd.DataFrame(lines))]


def _eigenvectors(analysis: CircuitAnalysis, feature: int) -> Chooser:
    assert analysis.extremes is not None
    views = views_in_order(analysis.features.iloc[feature]) if analysis.has_shares else [WEIGHTS]
    signals = [one for one in sorted(analysis.extremes.passages["signal"].unique()) if one >= FIRST_EIGENVECTOR]
    panels: dict[tuple[int, ...], list[Element]] = {
        (place,): [Text(_ABOUT_VIEWS[view]), *(_both_ends(analysis, feature, view, signal) for signal in signals)]
        for place, view in enumerate(views)
    }
    return Chooser({"View": [_VIEWS[view] for view in views]}, panels)


def _both_ends(analysis: CircuitAnalysis, feature: int, view: str, signal: int) -> BothEnds:
    assert analysis.extremes is not None
    title, text, end_titles = _about_signal(analysis, feature, view, signal)
    ends = []
    for end, end_title in zip(ENDS, end_titles, strict=True):
        wanted = {"feature": feature, "view": view, "signal": signal, "end": end}
        words = _select(analysis.extremes.tokens, wanted)["word"][:_WORDS]
        rows = _select(analysis.extremes.passages, wanted).itertuples()
        passages = [Passage(f"{row.value:+.3g}", *map(_visible, (row.before, row.word, row.after))) for row in rows]
        ends.append(End(end_title, list(map(_visible, words)), passages))
    return BothEnds(title, text, ends)


def _about_signal(analysis: CircuitAnalysis, feature: int, view: str, signal: int) -> tuple[str, str, tuple[str, str]]:
    """Its title, its meaning, and the titles of its ends."""
    if signal == 0:
        return "The real MLP", "This is the output itself, less its mean, and rests on no fit.", ("Highest", "Lowest")
    if signal < FIRST_EIGENVECTOR:
        about = "This is the one input direction that a linear probe of all positions would find. The pairs add to it."
        return "What the best linear map reads", about, ("Raises the output", "Lowers the output")
    pair = signal - FIRST_EIGENVECTOR
    carriers = None
    if analysis.carriers is None:
        value = analysis.values[feature, pair]
    else:
        carriers = _select(analysis.carriers, {"feature": feature, "view": view, "pair": pair})
        value = carriers["value"].iloc[0]
    unit = "along it" if view == WEIGHTS else "in standard deviations"
    meaning = f"Both ends {'raise' if value > 0 else 'lower'} the output, by λ times the square of the distance {unit}."
    return f"Eigenvector {pair + 1}, λ = {value:+.3g}", meaning + _carried_by(carriers), ("One end", "The other end")


def _carried_by(carriers: pd.DataFrame | None) -> str:
    if carriers is None or carriers["share"].isna().all():
        return ""
    named = carriers[(carriers["share"].abs() >= _WORTH_NAMING) | (carriers.index == carriers.index[0])]
    listed = ", ".join(f"{row.neuron} ({percent(row.share)})" for row in named.itertuples())
    spread = " So it is spread over many neurons." if named["share"].sum() < _SPREAD else ""
    return f" The neurons that carry it are {listed}, and all others ({percent(1 - named['share'].sum())}).{spread}"


def _logits(analysis: CircuitAnalysis, feature: int) -> list[Element]:
    """A token's direction needs no such account."""
    if (profiles := analysis.profiles) is None or analysis.name(feature).startswith("“"):
        return []
    raised, lowered = (
        ", ".join(f"“{_visible(profiles.spelling[token])}”" for token in tokens[:_WORDS])
        for tokens in profiles.logits.tokens[feature].tolist()
    )
    caveat = "Expect no sense in these lists if the direction is one for later layers to read."
    return [Text(f"Through the unembedding, the output's direction raises {raised}. It lowers {lowered}. {caveat}")]


def _select(table: pd.DataFrame, wanted: dict) -> pd.DataFrame:
    """A stored table may lack the column of views."""
    return table[np.all([table[column] == value for column, value in wanted.items() if column in table], 0)]


def _visible(text: str) -> str:
    return text.replace("\n", "↵")
