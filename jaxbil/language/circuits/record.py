"""What a run stores of one layer's circuits, in analysis.npz."""

import dataclasses
import re
from typing import ClassVar

import numpy as np
import pandas as pd

from jaxbil.language.circuits.circuit import Circuit
from jaxbil.language.circuits.columns import R_FIT, R_LINEAR, share_column
from jaxbil.language.circuits.positions import ALL
from jaxbil.language.circuits.profiles import Profiles

MOST_OUTPUTS = 16  # tokens, neurons or directions that a page describes
FIRST_EIGENVECTOR = 2  # among an output's signals
ENDS = ("high", "low")


@dataclasses.dataclass(frozen=True)
class TopContexts:
    """Where each feature is most active. Both are [features, contexts, tokens], and `tokens` index the `words`."""

    tokens: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class SpeltExtremes:
    """By `feature`, `signal` and `end`. Values are distances from the signal's mean.

    An output's signals are its real value, its best linear map, and the input along each of its leading eigenvectors.
    Those have a `view`, except in a stored run that knew only the weights.
    `tokens` has each `word` and its `mean`. `passages` has a `word`, its `value`, and the text `before` and `after`.
    """

    tokens: pd.DataFrame
    passages: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class RandomDirections:
    """The control of the search for circuits: the `scores` of the leaders among `count` random output directions."""

    count: np.ndarray
    scores: pd.DataFrame


@dataclasses.dataclass(frozen=True, kw_only=True)
class CircuitAnalysis:
    """The numbers behind the page.

    Attributes:
        site: the model's fingerprint, the layer, and the outputs' fingerprint.
        values: every output feature's eigenvalues.
        words: the spellings of the contexts' tokens. The first is empty, and stands for no token.
        leading: the features that are described as circuits, each with the `reason` for choosing it.
        strongest: how sparse the strongest features' interactions are. It needs an input SAE.
        inputs, interactions, directions, related, samples: the parts of their `Circuit`s, by `feature`.
        next_tokens: for each row of `ablations`, the tokens whose probability moved most.
        extremes: what lies at both ends of the first outputs, if they are tokens or directions.
        profiles: None in a run that was made with explore off.
        token_count: the tokens that were analysed. Not every stored run has it.
        random_directions: None with a fit, and in a stored run that was made without this control.
        outliers: the `outlier_table` of the tokens that were left out. None in a stored run that counted them.
        positions: by `feature`, the `kind` of positions that count, and for a likely token its `least_log_p`. None
            where all count.
        carriers: by `feature`, `view` and `pair`, that pair's `value`, and each `neuron` that carries a `share` of it.
        templates: by `feature`, an attribution's `effect_left`, and whether its templates were `held_out`.
    """

    site: np.ndarray
    values: np.ndarray
    contexts_out: TopContexts
    contexts_in: TopContexts | None
    words: np.ndarray
    features: pd.DataFrame
    thresholds: pd.DataFrame
    contrast: pd.DataFrame | None
    leading: pd.DataFrame
    strongest: pd.DataFrame | None
    inputs: pd.DataFrame
    interactions: pd.DataFrame
    directions: pd.DataFrame
    related: pd.DataFrame
    samples: pd.DataFrame
    ablations: pd.DataFrame | None
    next_tokens: pd.DataFrame | None = None
    extremes: SpeltExtremes | None = None
    profiles: Profiles | None = None
    token_count: np.ndarray | None = None
    random_directions: RandomDirections | None = None
    outliers: pd.DataFrame | None = None
    positions: pd.DataFrame | None = None
    carriers: pd.DataFrame | None = None
    templates: pd.DataFrame | None = None

    STORED_AS: ClassVar = {"extremes": "ends"}

    @property
    def has_directions(self) -> bool:
        """Whether the outputs are tokens, neurons or directions, and no SAE's or transcoder's features."""
        return "label" in self.features

    @property
    def is_fitted(self) -> bool:
        """Whether the form is a fit, and not the MLP's own."""
        return R_FIT in self.features

    @property
    def has_shares(self) -> bool:
        """A stored run may lack them, and so does one of an SAE with explore off."""
        return share_column(2) in self.features

    def positions_of(self, feature: int) -> str:
        return ALL if self.positions is None else str(self.positions["kind"][feature])

    def name(self, feature: int) -> str:
        """A token's or direction's label, or else the feature's number."""
        return str(self.features.get("label", self.features["feature"])[feature])

    def tokens_of(self, feature: int) -> list[str]:
        """For an output that is a token's logit or a difference of two: the one or the two, in quotation marks."""
        return re.split("(?<=”) - (?=“)", self.name(feature))

    def circuit(self, feature: int) -> Circuit:
        """That of one of the `leading` features."""

        def rows_of(table: pd.DataFrame) -> pd.DataFrame:
            return table[table["feature"] == feature].drop(columns="feature").reset_index(drop=True)

        inputs = rows_of(self.inputs)
        shares = rows_of(self.leading).iloc[0]
        scores = self.features.iloc[feature]
        return Circuit(
            feature=feature,
            values=self.values[feature],
            inputs=inputs,
            matrix=rows_of(self.interactions)["value"].to_numpy().reshape(len(inputs), len(inputs)),
            directions=rows_of(self.directions),
            related=rows_of(self.related),
            share=shares["share"],
            chance_share=shares["chance_share"],
            samples=rows_of(self.samples),
            r_linear=scores.get(R_LINEAR),
            r_fit=scores.get(R_FIT),
        )
