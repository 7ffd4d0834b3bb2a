"""The units' contributions, summed over a set of templates: by unit, and by layer and token."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxbil.language.attribution import check, one_slot, two_slots
from jaxbil.language.attribution.answers import logits_of
from jaxbil.language.attribution.prompt_sets import Question
from jaxbil.language.attribution.record import ROLES
from jaxbil.language.attribution.recording import Contribution, Passes, Recording
from jaxbil.language.attribution.templates import Template
from jaxbil.language.attribution.units import Site, Units, effect_of
from jaxbil.language.model.transformer import parts_of
from jaxbil.language.words import Logit

_SPARE_PATCHES = 4  # beyond the leaders, in case patching changes their order


@dataclasses.dataclass(frozen=True)
class Totals:
    """`answers` is [prompts, templates]. The amounts are sums over the templates.

    Attributes:
        amounts, by_place: [units], and [places, sites].
        next_tokens, next_probabilities: the likeliest on each prompt of the first template.
        answer_probabilities: there, of the tokens that the answer names. NaN for a function.
    """

    answers: np.ndarray
    amounts: np.ndarray
    by_place: np.ndarray
    next_tokens: np.ndarray
    next_probabilities: np.ndarray
    answer_probabilities: np.ndarray


@dataclasses.dataclass(frozen=True)
class Patched:
    """[units]: what really patching each moves, summed over the templates. NaN for those that were not patched."""

    amounts: np.ndarray


class Places(NamedTuple):
    """Where the templates' columns are counted: in their own if all have one form, or else by their `ROLES`."""

    labels: list[str]
    of_columns: list[np.ndarray]


def places_of(templates: Sequence[Template], tokenizer: Any) -> Places:
    first = templates[0]
    if not all(np.array_equal(template.slots, first.slots) for template in templates):
        return Places(list(ROLES[len(first.words)]), list(map(_roles, templates)))
    varies = np.any([(template.tokens != first.tokens).any(0) for template in templates], axis=0)
    labels = [label + " …" * bool(other) for label, other in zip(first.labels(tokenizer), varies, strict=True)]
    return Places(labels, [np.arange(first.length)] * len(templates))


def _roles(template: Template) -> np.ndarray:
    is_slot = template.slots >= 0
    has_begun, goes_on = np.maximum.accumulate(is_slot), np.maximum.accumulate(is_slot[::-1])[::-1]
    is_last = np.arange(template.length) == template.length - 1
    return np.select([template.slots == 0, template.slots == 1, is_last, ~goes_on, has_begun], [1, 3, 5, 4, 2], 0)


def contributions(recording: Recording) -> dict[Site, Contribution]:
    return (two_slots if recording.slots == 2 else one_slot).contributions(recording)


def totals(passes: Passes, units: Units, questions: Sequence[Question], places: Places) -> Totals:
    amounts = np.zeros(len(units))
    by_place = np.zeros((len(places.labels), len(units.sites)))
    example: list[np.ndarray] = []

    def add(recording: Recording) -> np.ndarray:
        found = contributions(recording)
        members = recording.batch.members
        amounts[:] += units.joined(
            {site: one.amounts[: len(members)].sum((0, 1), np.float64) for site, one in found.items()}
        )
        by_site = np.stack([found[site].amounts.sum(-1, np.float64) for site in units.sites], -1)
        for member, by_column in zip(members, by_site, strict=False):
            columns = places.of_columns[member][-len(by_column) :]
            np.add.at(by_place, columns, by_column[-len(columns) :])
        if not example:
            example.extend(_predictions(passes, recording))
        return recording.answers

    return Totals(passes.by_question(questions, add, "Attributing"), amounts, by_place, *example)


def _predictions(passes: Passes, recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    logits = logits_of(parts_of(passes.lm).head, np.asarray(recording.normed)[:, 0, 0])
    probabilities = special.softmax(np.asarray(logits, np.float64), -1)
    answer = recording.batch.questions[0].answer
    named = [token for token in answer if token is not None] if isinstance(answer, Logit) else []
    of_answer = probabilities[:, named].sum(-1) if named else np.full(len(probabilities), np.nan)
    return probabilities.argmax(-1), probabilities.max(-1), of_answer


def patched(
    passes: Passes, units: Units, questions: Sequence[Question], estimates: np.ndarray, leading: int
) -> Patched:
    """Patches units one at a time, until the `leading` ones are all among them."""
    amounts = np.full(len(units), np.nan)
    while True:
        ranked = units.ranked(np.where(np.isnan(amounts), estimates, amounts))
        if not np.isnan(amounts[ranked[:leading]]).any():
            return Patched(amounts)
        due = ranked[: leading + _SPARE_PATCHES]
        due = due[np.isnan(amounts[due])]
        answers, left = check.effects_left(passes, units, questions, list(due[:, None]), "Patching")
        amounts[due] = (effect_of(answers) - left).sum(-1)


def by_place_table(by_place: np.ndarray, units: Units, places: Places) -> pd.DataFrame:
    """The `amount` by `position`, `kind` and `layer`, from the first position that has any."""
    rows = [
        (position, places.labels[position], *site, amount)
        for position in range(int(by_place.any(1).argmax()), len(by_place))
        if any(position in columns for columns in places.of_columns)
        for site, amount in zip(units.sites, by_place[position], strict=True)
    ]
    return pd.DataFrame(rows, columns=["position", "token", "kind", "layer", "amount"])
