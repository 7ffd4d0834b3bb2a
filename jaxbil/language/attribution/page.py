"""The page of an attribution, and its shorter view in a notebook."""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from jaxbil.language.attribution import figures, verdict
from jaxbil.language.attribution.check import FEWEST_DRAWS
from jaxbil.language.attribution.prompt_sets import FEWEST_TO_SPLIT
from jaxbil.language.attribution.record import PROMPTS_FILE, UNITS_FILE, AttributionRecord, Leaders, names_of
from jaxbil.language.attribution.study import AttributionConfig
from jaxbil.language.attribution.units import HEAD
from jaxbil.language.attribution.verdict import quoted, signed
from jaxbil.language.left_out import ASSISTANT_ONLY
from jaxbil.report.drawing import shortened
from jaxbil.report.html import fragment
from jaxbil.report.page import (
    BothEnds,
    Card,
    Command,
    Element,
    End,
    Link,
    Page,
    Passage,
    Picture,
    Section,
    Table,
    Text,
    counted,
    percent,
    provenance,
    short_name,
)
from jaxbil.storage.folder import RunFolder
from jaxbil.study.runs import Runs

_MOST_TEMPLATES = 40  # on the page
_IN_A_SUMMARY = 12
_LONGEST_TEMPLATE = 400
_USUAL_TEXT = "tinystories:validation:1000"


def make_page(runs: Runs) -> Page:
    config = runs.config
    files = {"Prompts": config["prompts"], "Text": config["text"]}
    facts = {
        "Model": config["model"],
        **{name: file for name, file in files.items() if file},
        **provenance(runs.results),
    }
    page = page_of(runs.record(AttributionRecord), short_name(config["model"]), facts)
    if (step := _next_step(runs)) is None:
        return page
    return dataclasses.replace(page, sections=[*page.sections, Section("The next step", step[0], [Command(step[1])])])


def next_command(runs: Runs) -> str | None:
    return None if (step := _next_step(runs)) is None else step[1]


def _next_step(runs: Runs) -> tuple[str, str] | None:
    """What to ask next, and the command that asks it."""
    if (neurons := runs.record(AttributionRecord).neurons_to_explain()).empty:
        return None
    config = runs.config
    folder = RunFolder(runs.path).final_path
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) and folder != Path.cwd() else folder
    command = ["jaxbil", "circuits", config["model"], "--attribution", str(folder)]
    for key in ("tokenizer", *(("text_field", "turns", "encoding") if config["text"] else ())):
        if config.get(key) not in (None, AttributionConfig.model_fields[key].default):
            command += [f"--{key.replace('_', '-')}", config[key]]
    command += ["--text", config["text"] or _USUAL_TEXT, "--out", f"{folder}-circuits"]
    text = (
        f"This command takes what {' and '.join(names_of(neurons))} write{'s' * (len(neurons) == 1)}, and finds the "
        "directions of the MLP's input that it multiplies on ordinary text. It then removes those from the real "
        "model, as a check. Give it text of the kind that you care about."
    )
    return text, shlex.join(command)


def summary(runs: Runs) -> pd.DataFrame:
    record = runs.record(AttributionRecord)
    return _leading(record, _IN_A_SUMMARY) if record.has_effect else _answers(record)


def paragraphs(runs: Runs) -> list[str]:
    record = runs.record(AttributionRecord)
    return [*_in_a_chat(record), *verdict.opening(record), *verdict.warnings(record)]


def page_of(record: AttributionRecord, model: str, facts: Mapping[str, str]) -> Page:
    sections = [_map(record)] if record.has_effect else []
    if record.leaders is not None:
        sections.append(_circuit(record, record.leaders))
    if record.check is not None:
        sections.append(_check(record, record.check))
    if record.leaders is not None:
        sections.append(_leaders(record, record.leaders))
    if len(record.prompts) > 1:
        sections.append(_templates(record))
    slots = [verdict.slot_name(record, slot) for slot in range(record.slots)]
    others = f", and {counted(len(record.prompts) - 1, 'more template')}" if len(record.prompts) > 1 else ""
    return Page(
        title=f"Where {model} combines {slots[0]} with {slots[1]}"
        if slots[1:]
        else f"What carries {slots[0]} in {model}",
        subtitle=shortened(record.prompts["template"][0], _LONGEST_TEMPLATE) + others,
        exhibit=[Table(_answers(record))],
        opening=[*_in_a_chat(record), *verdict.opening(record)],
        warnings=verdict.warnings(record),
        sections=sections,
        facts={"The first prompt, as read": record.example["prompt"][0], **facts},
        csv_files={UNITS_FILE: record.units, PROMPTS_FILE: record.prompts},
    )


def notebook_view(record: AttributionRecord) -> str:
    sentences = [*verdict.warnings(record), *_in_a_chat(record), *verdict.opening(record)]
    parts: list[Element] = [Table(_answers(record)), *map(Text, sentences)]
    if record.has_effect:
        parts += [*_map(record).parts, Table(_leading(record, _IN_A_SUMMARY))]
    return fragment(parts)


def _in_a_chat(record: AttributionRecord) -> list[str]:
    return ["The prompts are in the model's chat template."] if record.example["is_chat"][0] else []


def _in_order(record: AttributionRecord) -> list[int]:
    """The prompts' numbers as a reader expects them, with the later slot changing first."""
    return [0, 2, 1, 3] if record.slots == 2 else [0, 1]


def _prompt_names(record: AttributionRecord) -> list[str]:
    words = record.example[["first", "second"][: record.slots]]
    return [", ".join(map(quoted, row)) for row in words.to_numpy()]


def _answers(record: AttributionRecord) -> pd.DataFrame:
    example = record.example
    is_short = example["prompt"].str.len().max() <= 90
    columns = {
        "Prompt": example["prompt"].str.replace("\n", "↵") if is_short else _prompt_names(record),
        f"Answer: {record.prompts['answer'][0]}": [signed(record, answer) for answer in record.answers[:, 0]],
    }
    if len(record.prompts) > 1:
        columns[f"Mean of {len(record.prompts):,} templates"] = [
            signed(record, answer) for answer in record.answers.mean(1)
        ]
    likeliest = zip(example["next_token"], example["next_probability"], strict=True)
    columns["Likeliest next token"] = [
        f"“{token}”, {percent(chance)}".replace("\n", "↵") for token, chance in likeliest
    ]
    return pd.DataFrame(columns).iloc[_in_order(record)]


def _leading(record: AttributionRecord, count: int) -> pd.DataFrame:
    units = record.heads_and_neurons.head(count)
    table = pd.DataFrame({"Unit": names_of(units), "Share": [f"{share:+.1%}" for share in units["share"]]})
    if record.slots == 1:
        table["Gradient's estimate"] = [f"{share:+.1%}" for share in units["estimate"]]
    if record.leaders is not None:
        table = table.head(len(record.leaders.units))
        table = table.assign(At=record.leaders.units["token"].map(quoted), How=record.leaders.units["how"])
    return table


def _map(record: AttributionRecord) -> Section:
    if record.slots == 2:
        title = "Where it is created"
        text = (
            "A unit is one head, neuron or norm. It creates an interaction if it makes more of the two slots together "
            "than the sum of what it makes of each. Its share is the part of the effect that comes from that, through "
            "all later layers, and the shares of all units sum to 100%. Nothing can be created before the later slot."
        )
    else:
        title = "Where it is carried"
        text = (
            "A unit is one head or neuron. Its share is how much of the effect moves when the first prompt takes that "
            "unit's output from the second. One signal passes through several units, so the shares need not sum to "
            "100%. This map adds up the estimates from one gradient."
        )
    caption = "The shares of each layer's units at each token, in percent. Blue works against the effect."
    if record.positions["position"].nunique() > figures.MOST_TOKENS:
        caption += f" Only the {figures.MOST_TOKENS} tokens with the largest shares are shown."
    if abs(others := record.units["share"].sum() - record.heads_and_neurons["share"].sum()) >= 0.05:
        caption += f" Other units than heads and neurons have {percent(others)}, and are in {UNITS_FILE}."
    if record.has_roles:
        caption += " The templates differ in form, so tokens are grouped by where they stand."
    return Section(title, text, [Picture("map", figures.layers_by_tokens(record), caption)])


def _circuit(record: AttributionRecord, leaders: Leaders) -> Section:
    figure, areas = figures.circuit(record, leaders)
    text = (
        "The leading units, with later layers higher, and the earlier units that bring each of them the most of "
        f"{'each' if record.slots == 2 else 'the'} slot. The embedding is the token itself. Click a leading unit "
        "for its account."
    )
    caption = (
        f"At most {figures.MOST_DRAWN} units are drawn. A line's width is the part of the slot that its source brings, "
        f"from {percent(figures.WEAKEST_SOURCE)} up. A dotted line works against it."
    )
    return Section("The circuit", text, [Picture("circuit", figure, caption, areas)])


def _check(record: AttributionRecord, check: pd.DataFrame) -> Section:
    if record.slots == 2:
        text = (
            "Here the real model runs with nothing held fixed, and each removed unit's output loses its interaction, "
            "so that it only adds up the slots. That takes away what the unit passes on from earlier units, as well as "
            "what it creates."
        )
    else:
        text = (
            "Here the first prompt runs in the real model, and takes all these units' outputs from the second at once."
        )
    if record.held_out:
        text += f" The check is on {counted(record.held_out, 'held-out template')}, which had no part in the ranking."
    else:
        text += (
            f" It is checked on its own prompts, which flatters it. With {FEWEST_TO_SPLIT} templates or more, some are "
            "held out."
        )
    has_interval = check["low"].notna().any()
    caption = (
        "Random units are other ones of the same kinds and layers, or of the nearest layer where one has too few. They "
        f"are drawn anew for each template, and at least {FEWEST_DRAWS} times. "
    ) + ("The bands are 95% intervals over the templates." if has_interval else "An interval needs five templates.")

    def cell(row: pd.Series) -> str:
        return percent(row["left"]) + (f" ({percent(row['low'])} to {percent(row['high'])})" if has_interval else "")

    table = check.assign(cell=check.apply(cell, axis=1)).pivot(index="units", columns="ranking", values="cell")
    table = table[check["ranking"].unique()].rename(columns=figures.RANKING_LABELS).rename_axis("Units").reset_index()
    picture = Picture("check", figures.check_curves(check, record.slots), caption)
    return Section("The check", text, [picture, *_against_one_slot(check), Table(table)])


def _against_one_slot(check: pd.DataFrame) -> list[Text]:
    rows = verdict.headline(check)
    alone = rows[rows.index.str.endswith("slot")]
    if alone.empty or alone["left"].isna().any():
        return []
    best, ours = alone.loc[alone["left"].abs().idxmin()], rows.loc["share"]
    text = (
        f"The {ours['units']:.0f} units that carry most of the {best.name} alone, as ordinary attribution patching "
        f"finds them, leave {percent(best['left'])} of the effect, against {percent(ours['left'])} for the leading "
        f"ones. They create {percent(best['share'])} of it, against {percent(ours['share'])}."
    )
    if abs(best["left"]) < abs(ours["left"]) and best["share"] < ours["share"]:
        text += " So that ranking is better for cutting the effect off, and this one for finding where it is made."
    return [Text(text)]


def _leaders(record: AttributionRecord, leaders: Leaders) -> Section:
    table = _leading(record, len(leaders.units))
    cards = [_card(record, leaders, name, share) for name, share in zip(table["Unit"], table["Share"], strict=True)]
    table["Unit"] = [Link(name, figures.anchor_of(name)) for name in table["Unit"]]
    text = f"Each has its own address on this page, and {UNITS_FILE} lists all units."
    if table["Unit"].map(lambda link: link.text.startswith(HEAD)).any():
        text += (
            " A head's push is its output times the answer's gradient, so its differences between the prompts are "
            "about what the head does to the answer."
        )
    if record.slots == 1:
        text = f"These shares come from really patching each unit. {text}"
    if len(record.prompts) > 1:
        text += (
            f" Mechanisms and sources are measured on {counted(int(leaders.templates), 'template')}, and tokens and "
            "values on the first."
        )
    return Section("The leading units", text, [Table(table), *cards])


def _card(record: AttributionRecord, leaders: Leaders, name: str, share: str) -> Card:
    def of_it(table: pd.DataFrame) -> pd.DataFrame:
        return table[table["unit"] == name]

    unit = of_it(leaders.units).iloc[0]
    is_head = name.startswith(HEAD)
    parts = of_it(leaders.mechanisms).sort_values("part", ascending=False)
    split = ", ".join(f"{row.mechanism} {percent(row.part)}" for row in parts.itertuples() if abs(row.part) >= 0.005)
    account = f"It {verdict.how_it_works(record, unit['how'])}."
    if split:
        account += f" By mechanism, {'its share' if record.slots == 2 else 'the estimate of its share'} is: {split}."
    if record.slots == 1 and verdict.gradients_errors(record.units).notna()[unit.name]:
        account += " Patching does not bear that estimate out, so treat this account and the sources as a guess."

    labels = {"attention": f"attention to {quoted(unit['attends_to'])}", "push": "push on the answer"}
    order = _in_order(record)
    rows = [
        [labels.get(quantity, quantity), *(f"{value:+.3g}" for value in its_own["value"].to_numpy()[order])]
        for quantity, its_own in of_it(leaders.values).groupby("quantity", sort=False)
    ]
    columns = [f"At {quoted(unit['token'])}", *np.take(_prompt_names(record), order)]
    elements: list[Element] = [Text(account), Table(pd.DataFrame(rows, columns=columns))]
    for slot, sources in of_it(leaders.sources).groupby("slot"):
        elements.append(Text(f"It gets {verdict.slot_name(record, slot)} from{_sources(sources, is_head)}"))
    if record.passages is not None and len(found := of_it(record.passages)):
        found = found.replace("\n", "↵", regex=True)
        passages = [Passage(f"{row.value:.3g}", row.before, row.token, row.after) for row in found.itertuples()]
        measure = "push" if is_head else "output, with the sign of its largest one above counted as positive"
        about = f"Each number is its {measure}. Its median on the text is {found['typical'].iloc[0]:.3g}."
        about += f" In its chats, {ASSISTANT_ONLY}." * ("assistant_only" in found)
        elements.append(BothEnds("Its top passages", about, [End("", [], passages)]))
    return Card(figures.anchor_of(name), f"{name.capitalize()}: {share}", elements)


def _sources(sources: pd.DataFrame, with_tokens: bool) -> str:
    strong = sources[sources["part"].abs() >= figures.WEAKEST_SOURCE]
    if strong.empty:
        return f" many units, of which none brings {percent(figures.WEAKEST_SOURCE)}."
    listed = [
        f"{row.source}{f' at {quoted(row.token)}' * with_tokens}, {percent(row.part)}" for row in strong.itertuples()
    ]
    return f": {'; '.join(listed)}; all others, {percent(1 - strong['part'].sum())}."


def _templates(record: AttributionRecord) -> Section:
    rows = record.prompts.groupby("held_out").head(_MOST_TEMPLATES // 2)
    table = pd.DataFrame(
        {
            "Template": [shortened(text, _LONGEST_TEMPLATE) for text in rows["template"]],
            "Answer": rows["answer"],
            "Effect": [signed(record, effect) for effect in rows["effect"]],
            "Held out": np.where(rows["held_out"], "yes", ""),
        }
    )
    which = "all" if len(rows) == len(record.prompts) else f"{len(rows)} of the {len(record.prompts):,}"
    text = f"The shares come from those that are not held out. Here are {which}, and {PROMPTS_FILE} has their answers."
    return Section("The templates", text, [Table(table)])
