"""`attribute`, the way in from Python, and the `Attribution` that it returns."""

import dataclasses
import functools
import logging
import numbers
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxbil.errors import InputError
from jaxbil.language.attribution import check, mechanisms, passages, prompt_sets, shares, two_slots, verdict
from jaxbil.language.attribution.answers import label_of
from jaxbil.language.attribution.prompt_sets import Question, Row
from jaxbil.language.attribution.record import AttributionRecord, CheckedPrompts, Leaders, divisor
from jaxbil.language.attribution.recording import Passes, record, require_room
from jaxbil.language.attribution.units import ANSWER, EMBEDDING, FINAL_NORM, NEURON, Site, Units, effect_of
from jaxbil.language.model.transformer import Transformer, has_edits, parts_of, require_transformer
from jaxbil.language.text.documents import TextSample
from jaxbil.language.text.files import Text, documents
from jaxbil.language.text.tokens import spellings
from jaxbil.language.words import Logit
from jaxbil.storage.stage import Stage
from jaxbil.tensor.arrays import as_count

_log = logging.getLogger(__name__)

R = TypeVar("R")

USUAL_LEADING = 12
MOST_LEADING = 200
_MOST_STORED = 32  # templates of the check
_NO_SHARE = 1e-5


@dataclasses.dataclass(frozen=True)
class Inquiry:
    """The `chosen` questions rank the units, and those `held_out` check them."""

    chosen: Sequence[Question]
    held_out: Sequence[Question]
    chat: bool | None


@dataclasses.dataclass(frozen=True)
class _Table:
    rows: pd.DataFrame


def attribute(
    lm: Transformer,
    prompts: Any,
    answer: Any = None,
    *,
    held_out: Any = None,
    chat: bool | None = None,
    leading: int = USUAL_LEADING,
    encoding: str | None = None,
    progress: bool = True,
) -> "Attribution":
    """Which heads and neurons make the answer depend on one slot of a prompt, or on two slots together.

    Args:
        prompts: a template such as "The movie was {very|not} {good|bad}, so I felt", or a list of them. It may also be
            a .csv, .jsonl or .txt file, a DataFrame or a list of dicts, whose rows have a `template`, `messages`, or
            `clean` and `corrupted`, and perhaps an `answer`, and for a chat model the start of its `reply`.
        answer: a token, a difference such as " happy - sad", or a function in `jax.numpy` from the next token's logits
            [vocabulary] to a number. A list has one for each prompt.
        held_out: how many of the prompts are kept for the check, or other prompts for it. By default a quarter are
            kept, from 5 to 32, if there are at least 10.
        chat: whether text is the user's message in the model's chat template. By default it is, for a chat model.
        leading: how many units are described, and with one slot really patched.
        encoding: of a file, if it is not UTF-8.
    """
    require_transformer(lm)
    if lm.in_bfloat16:
        raise InputError(
            "An attribution divides small differences between prompts, which bfloat16's rounding would drown. "
            "Load the model without mixed_precision."
        )
    is_count = held_out is None or isinstance(held_out, numbers.Number)
    others = held_out if is_count else prompt_sets.rows_of(held_out, encoding)
    inquiry = inquiry_of(lm, prompt_sets.rows_of(prompts, encoding), answer, others, chat, None)
    found = Attribution(lm, inquiry, leading, progress)
    for warning in verdict.warnings(found._first_results):
        _log.warning(warning)
    return found


def inquiry_of(
    lm: Transformer, rows: Sequence[Row], answer: Any, held_out: Any, chat: bool | None, memory_budget: float | None
) -> Inquiry:
    """Makes every check. `held_out` is None, a count, or a list of further rows."""
    if has_edits(lm):
        raise InputError(
            "This model has an edit at a hook point, whose share cannot be told. Use the model without it."
        )
    if isinstance(held_out, list):
        is_for_the_others = prompt_sets.all_have_answers(rows) and not prompt_sets.all_have_answers(held_out)
        chosen = prompt_sets.questions_of(lm, rows, None if is_for_the_others else answer, chat)
        inquiry = Inquiry(chosen, prompt_sets.unseen(_others(lm, held_out, answer, chat, chosen), chosen), chat)
    else:
        inquiry = Inquiry(*prompt_sets.held_out_of(prompt_sets.questions_of(lm, rows, answer, chat), held_out), chat)
    require_room(lm, [*inquiry.chosen, *inquiry.held_out], memory_budget)
    return inquiry


def _others(
    lm: Transformer, rows: Sequence[Row], answer: Any, chat: bool | None, like: Sequence[Question]
) -> list[Question]:
    """Rows without an answer take the one given, or else the one that all the questions `like` have."""
    if prompt_sets.all_have_answers(rows) or isinstance(answer, list | np.ndarray | pd.Series):
        answer = None
    elif answer is None and all(question.answer == like[0].answer for question in like):
        answer = like[0].answer
    return prompt_sets.questions_of(lm, rows, answer, chat, like)


class Attribution:
    """What `attribute` found. The check and the accounts of the leading units are computed when they are first read.

    Attributes:
        effect: the mean over the templates. With one slot it is the second prompt's answer less the first's. With two
            it is what the slots do together, beyond the sum of what each does.
        units: a row for each, by `kind`, `layer` and `index`, with the largest `share` of the effect first.
        positions: the shares by `position` and `token`, `kind` and `layer`.
        prompts: a row for each template, with its answers, its effect, and whether it is `held_out`.
    """

    def __init__(
        self, lm: Transformer, inquiry: Inquiry, leading: int, progress: bool, stage: Stage | None = None
    ) -> None:
        self._lm = lm
        self._inquiry = inquiry
        self._leading = 0 if leading == 0 else as_count("leading", leading, MOST_LEADING)
        self._stage = stage
        self._passes = Passes(lm, progress)
        chosen = inquiry.chosen
        self._slots = len(chosen[0].template.words)
        self._units = Units(parts_of(lm), self._slots)

        places = shares.places_of([question.template for question in chosen], lm.tokenizer)
        totals = self._once("shares", shares.Totals, lambda: shares.totals(self._passes, self._units, chosen, places))
        self._whole = divisor(effect_of(totals.answers), totals.answers)
        self._amounts = totals.amounts
        columns = {}
        if self._slots == 1:
            patch = functools.partial(shares.patched, self._passes, self._units, chosen, totals.amounts, self._leading)
            patched = self._once(f"patched-{self._leading}", shares.Patched, patch).amounts
            self._amounts = np.where(np.isnan(patched), totals.amounts, patched)
            columns = {"estimate": totals.amounts / self._whole, "patched": patched / self._whole}

        units = self._with_shares(self._units.table.assign(amount=self._amounts)).assign(**columns)
        self._first_results = AttributionRecord(
            prompts=self._prompts_table(totals.answers),
            example=self._example_table(totals),
            units=_without_idle(units.sort_values("amount", key=lambda amounts: -amounts.abs(), kind="stable")),
            positions=_without_idle(self._with_shares(shares.by_place_table(totals.by_place, self._units, places))),
        )
        self.units, self.positions, self.prompts = (
            getattr(self._first_results, name).copy() for name in ("units", "positions", "prompts")
        )
        self.effect = float(self.prompts["effect"].mean())

    @property
    def layers(self) -> pd.DataFrame:
        """The shares summed by layer, with a column for each kind."""
        return self._first_results.units.groupby(["layer", "kind"])["share"].sum(min_count=1).unstack()

    def by_position(self, template: int = 0) -> pd.DataFrame:
        """One template's shares of its own effect, by unit and by column. With one slot they are the estimates.

        `template` is its index in `prompts`. With two slots, `created` is the joint part that a neuron creates.
        """
        questions = [*self._inquiry.chosen, *self._inquiry.held_out]
        if not isinstance(template, numbers.Integral) or not 0 <= int(template) < len(questions):
            raise InputError(
                f"template must be an index of `prompts`, from 0 to {len(questions) - 1}; got {template!r}."
            )
        question = questions[template]
        recording = record(self._lm, next(prompt_sets.batches_of([question])))
        columns = min(question.template.lengths_from)
        found = {site: one.amounts[0, -columns:] for site, one in shares.contributions(recording).items()}
        values = {"share": self._units.joined(found) / divisor(recording.effects, recording.answers)}
        if self._slots == 2:
            created = (two_slots.created_by(layer, columns=columns)[1].units[0, 0] for layer in recording.layers)
            by_neuron = self._units.joined({Site(NEURON, layer): np.asarray(one) for layer, one in enumerate(created)})
            values["created"] = np.where(self._units.table["kind"] == NEURON, by_neuron, np.nan)
        tokens = pd.DataFrame(enumerate(question.template.labels(self._lm.tokenizer)), columns=["position", "token"])
        table = tokens[-columns:].merge(self._units.table, how="cross")
        return table.assign(**{name: array.ravel() for name, array in values.items()})

    def remaining(self, count: int, prompts: Any = None, answer: Any = None) -> float:
        """The part of the effect that the real model keeps without the `count` leading heads and neurons.

        It is measured on those `prompts`, by default on the held-out ones, and if there are none on its own.
        """
        ranked = self._units.ranked(self._amounts)
        if count == 0:
            return 1.0
        removed = ranked[: as_count("count", count, len(ranked))]
        questions = self._checked_on
        if prompts is not None:
            read = _others if answer is None else prompt_sets.questions_of
            rows = prompt_sets.rows_of(prompts)
            questions = read(self._lm, rows=rows, answer=answer, chat=self._inquiry.chat, like=self._inquiry.chosen)
        elif answer is not None:
            raise InputError("An answer belongs to other prompts. Give those too.")
        return check.remaining(self._passes, self._units, questions, removed)

    @functools.cached_property
    def check(self) -> pd.DataFrame:
        """The part of the effect that is `left`, with its interval, by `ranking` and by the `units` removed."""

        def curves() -> _Table:
            return _Table(
                check.curves(self._passes, self._units, self._inquiry.chosen, self._checked_on, self._amounts)
            )

        table = self._once(f"check-{self._leading if self._slots == 1 else 0}", _Table, curves).rows
        table = table.assign(ranking=np.take(check.RANKINGS, table["ranking"]), share=table["amount"] / self._whole)
        return table[["ranking", "units", "left", "low", "high", "share"]]

    @property
    def leaders(self) -> Leaders:
        """Tables of how the leading units work, of their values on the prompts, and of their sources."""
        return self._described[0]

    def passages(self, text: Text, tokens: int = passages.USUAL_TOKENS) -> pd.DataFrame:
        """Where each leading unit is most active, in a sample of that many `tokens` of a text."""
        return self._passages_of(passages.sample_of(self._lm, documents(text), as_count("tokens", tokens)))

    def write_report(
        self, path: str | os.PathLike[str], text: Text | None = None, figures: Collection[str] = ()
    ) -> None:
        """Write the page that `jaxbil attribute` makes, with its figures in a folder of the same name beside it."""
        from jaxbil.language.attribution.page import page_of
        from jaxbil.report.html import write_report

        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path} is no name for a page. End it in .html.")
        sample = None if text is None else passages.sample_of(self._lm, documents(text), passages.USUAL_TOKENS)
        page = page_of(self.record(sample), f"a {self._lm.config.family} model", {})
        write_report(page, file, file.with_name(f"{file.stem}-figures"), figures)

    def record(self, sample: TextSample | None = None) -> AttributionRecord:
        """All that the page shows. Without an effect there is nothing to check or to describe."""
        found = self._first_results
        if not found.has_effect:
            return found
        found = dataclasses.replace(found, check=self.check, checked=_as_stored(self._checked_on[:_MOST_STORED]))
        if not self._leaders:
            return found
        return dataclasses.replace(found, leaders=self.leaders, passages=sample and self._passages_of(sample))

    def __repr__(self) -> str:
        found = self._first_results
        units = found.units.head(USUAL_LEADING).to_string(float_format="{:.3f}".format)
        return "\n".join([*verdict.warnings(found), *verdict.opening(found), units])

    def _repr_html_(self) -> str:
        from jaxbil.language.attribution.page import notebook_view

        return notebook_view(self._first_results)

    @property
    def _checked_on(self) -> Sequence[Question]:
        return self._inquiry.held_out or self._inquiry.chosen

    @property
    def _leaders(self) -> list[int]:
        ranked = self._units.ranked(self._amounts)[: self._leading]
        return ranked[np.abs(self._amounts[ranked]) > _NO_SHARE * abs(self._whole)].tolist()

    @functools.cached_property
    def _described(self) -> tuple[Leaders, list[mechanisms.Probe]]:
        if not self._leaders:
            raise InputError("There is no unit to describe: `leading` is 0, or no head or neuron has a share.")
        describe = functools.partial(mechanisms.describe, self._units, self._leaders, self._lm.tokenizer)
        return self._passes.of_a_sample(self._inquiry.chosen, describe)

    def _passages_of(self, sample: TextSample) -> pd.DataFrame:
        return passages.top_passages(self._lm, self._described[1], sample, self._passes.progress)

    def _once(self, name: str, kind: type[R], compute: Callable[[], R]) -> R:
        return compute() if self._stage is None else (self._stage / name).once(kind, compute)

    def _with_shares(self, table: pd.DataFrame) -> pd.DataFrame:
        """A total `amount` becomes a `share`, and a mean over the templates."""
        amounts = table.pop("amount")
        return table.assign(share=amounts / self._whole, amount=amounts / len(self._inquiry.chosen))

    def _prompts_table(self, answers: np.ndarray) -> pd.DataFrame:
        chosen, held_out = self._inquiry.chosen, self._inquiry.held_out
        if held_out:
            answers = np.hstack(
                [answers, self._passes.by_question(held_out, lambda one: one.answers, "Held-out prompts")]
            )
        questions = [*chosen, *held_out]
        return pd.DataFrame(
            {
                "row": [question.row for question in questions],
                "template": [question.template.text for question in questions],
                "answer": [label_of(self._lm, question.answer) for question in questions],
                "held_out": np.arange(len(questions)) >= len(chosen),
                "effect": effect_of(answers),
                **{f"answer_{number}": row for number, row in enumerate(answers)},
            }
        )

    def _example_table(self, totals: shares.Totals) -> pd.DataFrame:
        template = self._inquiry.chosen[0].template
        numbers = range(len(template.prompts))
        slots = zip(("first", "second"), enumerate(template.words), strict=False)
        return pd.DataFrame(
            {
                "prompt": template.prompts,
                "is_chat": template.is_chat,
                **{name: [words[number >> slot & 1] for number in numbers] for name, (slot, words) in slots},
                "next_token": spellings(self._lm.tokenizer, totals.next_tokens),
                "next_probability": totals.next_probabilities,
                "answer_probability": totals.answer_probabilities,
            }
        )


def _as_stored(questions: Sequence[Question]) -> CheckedPrompts | None:
    """None if an answer is a function, which no file can hold."""
    answers = [question.answer for question in questions if isinstance(question.answer, Logit)]
    if len(answers) < len(questions):
        return None
    templates = [question.template for question in questions]
    tokens = np.full((len(templates), len(templates[0].tokens), max(one.length for one in templates)), -1, np.int32)
    for rows, template in zip(tokens, templates, strict=True):
        for row, its_own, is_real in zip(rows, template.tokens, template.is_real, strict=True):
            row[: is_real.sum()] = its_own[is_real]
    return CheckedPrompts(tokens, np.array([answer.as_pair() for answer in answers], np.int32))


def _without_idle(table: pd.DataFrame) -> pd.DataFrame:
    """The embedding and the answer are seldom more than linear, and a model may have no final norm."""
    is_idle = table["kind"].isin([EMBEDDING, FINAL_NORM, ANSWER]) & (table["amount"] == 0)
    return table[~is_idle].reset_index(drop=True)
