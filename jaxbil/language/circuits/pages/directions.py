"""The report on tokens and the user's own directions: what drives each, how exactly, and what an edit does."""

import pandas as pd

from jaxbil.language.circuits.columns import R_FIT, R_LINEAR, r_column, ranks_in
from jaxbil.language.circuits.moments import FEWEST_TOKENS
from jaxbil.language.circuits.pages.ablations import ablation_section, effect_sentence
from jaxbil.language.circuits.pages.checks import faithfulness_section, fit_note, noted_picture
from jaxbil.language.circuits.pages.features import circuit_pictures, explorer_section
from jaxbil.language.circuits.pages.figures import r_by_rank
from jaxbil.language.circuits.record import ENDS, FIRST_EIGENVECTOR, MOST_OUTPUTS, CircuitAnalysis
from jaxbil.report.page import BothEnds, Chooser, Element, End, Passage, Section, Table, Text, number

_WORDS = 8
_IN_THE_OPENING = 2


def direction_opening(analysis: CircuitAnalysis) -> list[str]:
    return [finding(analysis, feature) for feature in analysis.features["feature"][:_IN_THE_OPENING]]


def direction_sections(analysis: CircuitAnalysis, row: pd.Series) -> list[Section]:
    described = analysis.features.head(MOST_OUTPUTS)
    rest = f" features.csv has the outputs after these {MOST_OUTPUTS}." if len(analysis.features) > MOST_OUTPUTS else ""
    sections = [
        explorer_section(analysis, row),
        Section(
            "What an output is" if len(described) <= _IN_THE_OPENING else "Further outputs",
            "An output is the dot product of the MLP's output with one direction, so it grows with that direction's "
            "length. For a token, that is its direct effect on the logit, before the final norm divides by the "
            f"residual stream's size. {fit_note(row)}{rest}",
            [Text(finding(analysis, feature)) for feature in described["feature"][_IN_THE_OPENING:]],
        ),
        Section(
            "Which inputs drive it",
            "Each panel shows both ends of one quantity. First come the tokens on which it is farthest from its mean "
            f"on average, among those seen {FEWEST_TOKENS} times or more. Then come the passages where it is farthest, "
            "each with that distance. "
            "The MLP reads the marked token, and writes towards the one that follows it. "
            "The eigenvectors are those of the largest |λ|. The next section shows how much they explain.",
            [_drivers(analysis, described["feature"].tolist())],
        ),
        Section(
            "How exact this account is",
            "Pearson's r between the real MLP's output and its prediction, on every analysed token. A prediction at "
            "some rank is that many eigenpairs of the fit, plus the linear term that suits them best. So the "
            "eigenpairs explain only what they add to the best linear map.",
            [
                Table(r_table(described)),
                noted_picture("r_by_rank", r_by_rank(described), "Each colour is one output.", row),
            ],
        ),
    ]
    if len(analysis.inputs) or len(analysis.directions):
        about = "The input features and the directions that you gave, on each output's top two eigenvectors."
        sections.append(Section("Circuits", about, [circuit_pictures(analysis, row)]))
    if analysis.ablations is not None:
        sections.append(ablation_section(analysis))
    return [*sections, faithfulness_section(row, transcoder=False)]


def r_table(features: pd.DataFrame) -> pd.DataFrame:
    by_rank = {r_column(rank): f"Rank {rank}" for rank in ranks_in(features)}
    titles = {R_LINEAR: "Linear", **by_rank, R_FIT: "Whole fit"}
    cells = {title: features[column].map(number) for column, title in titles.items()}
    return pd.DataFrame({"Output": features["label"], **cells})


def finding(analysis: CircuitAnalysis, feature: int) -> str:
    assert analysis.extremes is not None
    r = analysis.features.iloc[feature]
    words = _select(analysis.extremes.tokens, feature, 0, ENDS[0])["word"][:5]
    promoted = f"On average, the MLP promotes {r.label} most on {_quoted(words)}."
    sentences = [promoted if len(words) else f"{r.label}:"]
    sentences.append(
        f"The quadratic fit predicts this output with r = {number(r[R_FIT])}, two eigenpairs with a linear term "
        f"{number(r[r_column(2)])}, and the best linear map {number(r[R_LINEAR])}."
    )
    if (table := analysis.ablations) is not None:
        ablations = table[(table["feature"] == feature) & (table["active_tokens"] >= FEWEST_TOKENS)]
        sentences += [effect_sentence(ablations)] if len(ablations) else []
    return " ".join(sentences)


def _drivers(analysis: CircuitAnalysis, features: list[int]) -> Chooser:
    assert analysis.extremes is not None
    signals = sorted(analysis.extremes.passages["signal"].unique())
    panels: dict[tuple[int, ...], list[Element]] = {}
    for place, feature in enumerate(features):
        panels[(place,)] = [_both_ends(analysis, feature, signal) for signal in signals]
    return Chooser({"Output": [analysis.name(feature) for feature in features]}, panels)


def _both_ends(analysis: CircuitAnalysis, feature: int, signal: int) -> BothEnds:
    assert analysis.extremes is not None
    title, text, end_titles = _about_signal(analysis, feature, signal)
    ends = []
    for end, end_title in zip(ENDS, end_titles, strict=True):
        words = _select(analysis.extremes.tokens, feature, signal, end)["word"][:_WORDS]
        rows = _select(analysis.extremes.passages, feature, signal, end).itertuples()
        passages = [Passage(f"{row.value:+.3g}", *map(_visible, (row.before, row.word, row.after))) for row in rows]
        ends.append(End(end_title, list(map(_visible, words)), passages))
    return BothEnds(title, text, ends)


def _about_signal(analysis: CircuitAnalysis, feature: int, signal: int) -> tuple[str, str, tuple[str, str]]:
    """Its title, its meaning, and the titles of its ends."""
    if signal == 0:
        return "The real MLP", "This is the output itself, and rests on no fit.", ("Promotes", "Suppresses")
    if signal < FIRST_EIGENVECTOR:
        return (
            "The best linear map",
            "This is the baseline, which reads one input direction.",
            ("Promotes", "Suppresses"),
        )
    index = signal - FIRST_EIGENVECTOR
    value = analysis.values[feature, index]
    effect = "raise" if value > 0 else "lower"
    meaning = f"The numbers are the centred input along it. Both ends {effect} the output, by λ times the square."
    return f"Eigenvector {index + 1}, λ = {value:+.3g}", meaning, ("One end", "The other end")


def _select(table: pd.DataFrame, feature: int, signal: int, end: str) -> pd.DataFrame:
    return table[(table["feature"] == feature) & (table["signal"] == signal) & (table["end"] == end)]


def _quoted(words: pd.Series) -> str:
    return ", ".join(f"“{_visible(word)}”" for word in words)


def _visible(text: str) -> str:
    return text.replace("\n", "↵")
