"""The tables of an attribution. docs/attribution.md describes their columns."""

import dataclasses

import numpy as np
import pandas as pd

from jaxbil.language.attribution.units import HEAD, KINDS, NEURON

UNITS_FILE = "units.csv"
PROMPTS_FILE = "prompts.csv"

ROLES = {
    1: ("the text before", "the slot", "the text between", "", "the text after", "the last token"),
    2: ("the text before", "the first slot", "the text between", "the second slot", "the text after", "the last token"),
}

_NEAR_THE_LEADER = 0.5  # of its share
_MOST_EXPLAINED = 3
_ROUNDING = 1e-4  # of the answers. A smaller effect is not divided by


@dataclasses.dataclass(frozen=True)
class Leaders:
    """The leading heads and neurons, on a sample of that many `templates`. Each table names its `unit`.

    Attributes:
        units: `how` each works. In the first template it acts most at `token`, where a head `attends_to` another.
        mechanisms: the `part` of its share that each `mechanism` gives.
        values: each `quantity` of it on the first template's prompts, by their numbers.
        sources: by `slot`, the earlier units that bring it the largest `part` of that slot, and at which `token`.
    """

    templates: np.ndarray
    units: pd.DataFrame
    mechanisms: pd.DataFrame
    values: pd.DataFrame
    sources: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class CheckedPrompts:
    """The templates of the check, so that another run can repeat it with an edit of its own.

    `tokens` is [templates, prompts, length], and `answers` [templates, 2] has each `Logit`. Both are padded with -1.
    """

    tokens: np.ndarray
    answers: np.ndarray


@dataclasses.dataclass(frozen=True)
class AttributionRecord:
    """`example` has a row for each prompt of the first template. A notebook's view lacks the optional fields."""

    prompts: pd.DataFrame
    example: pd.DataFrame
    units: pd.DataFrame
    positions: pd.DataFrame
    check: pd.DataFrame | None = None
    leaders: Leaders | None = None
    passages: pd.DataFrame | None = None
    checked: CheckedPrompts | None = None

    @property
    def slots(self) -> int:
        return len(self.example) // 2

    @property
    def answers(self) -> np.ndarray:
        """[prompts, templates]."""
        return self.prompts[[f"answer_{number}" for number in range(len(self.example))]].to_numpy().T

    @property
    def has_effect(self) -> bool:
        return bool(self.units["share"].notna().any())

    @property
    def has_roles(self) -> bool:
        """Whether the templates differ in form, so that `positions` has their `ROLES` in place of tokens."""
        return bool(self.positions["token"].isin(ROLES[self.slots]).all()) and len(self.prompts) > 1

    @property
    def held_out(self) -> int:
        return int(self.prompts["held_out"].sum())

    @property
    def heads_and_neurons(self) -> pd.DataFrame:
        return self.units[self.units["kind"].isin(KINDS)]

    def neurons_to_explain(self, layer: int | None = None) -> pd.DataFrame:
        """The neuron with the highest share, of all or of that `layer`, and any in its layer that come near it."""
        neurons = self.units[(self.units["kind"] == NEURON) & (self.units["share"] > 0)]
        if len(neurons) and layer is None:
            layer = neurons["layer"].iloc[0]
        neurons = neurons[neurons["layer"] == layer]
        return neurons[neurons["share"] >= _NEAR_THE_LEADER * neurons["share"].max()].head(_MOST_EXPLAINED)

    def words(self, slot: int) -> tuple[str, str]:
        """Of the first template."""
        column = self.example[("first", "second")[slot]]
        return column[0], column[1 << slot]


def divisor(effects: np.ndarray, answers: np.ndarray) -> float:
    """The sum of the `effects`, or NaN if it cannot be told from rounding."""
    total = float(effects.sum())
    return total if abs(total) > _ROUNDING * np.abs(answers).max(0).sum() else np.nan


def name_of(kind: str, layer: int, index: int) -> str:
    """
    >>> name_of("neuron", 13, 658), name_of("mlp norm", 2, 0), name_of("final norm", 30, 0)
    ('neuron 13.658', 'mlp norm 2', 'final norm')
    """
    if kind in (HEAD, NEURON):
        return f"{kind} {layer}.{index}"
    return f"{kind} {layer}" if kind.startswith(("attention", "mlp")) else kind


def names_of(units: pd.DataFrame) -> list[str]:
    return [name_of(*unit) for unit in zip(units["kind"], units["layer"], units["index"], strict=True)]
