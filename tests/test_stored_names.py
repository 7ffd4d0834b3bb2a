"""Python names that are part of the stored format. The fixture lists them: add to it, and never change an entry.

A record's fields name its arrays, a config's fields are the keys of config.json, and the names of a model's settings
enter its fingerprint. To rename one of them, migrate the stored runs.
"""

import json
import types
import typing

import pandas as pd
import pytest
from families import CASES, TINY
from helpers import FIXTURES

import jaxbil
from jaxbil.classifiers.studies.challenge import ChallengeRecord
from jaxbil.classifiers.studies.cp import CPRecord
from jaxbil.classifiers.studies.grokking import GrokkingRecord
from jaxbil.classifiers.studies.masks import MaskRecord
from jaxbil.classifiers.studies.sizes import SizeRecord
from jaxbil.classifiers.studies.transfer import TransferRecord
from jaxbil.classifiers.studies.vision.deep import DeepRecord
from jaxbil.classifiers.studies.vision.one_layer import ClassifierRecord
from jaxbil.classifiers.studies.vision.regression import RegressionRecord
from jaxbil.language.attribution.record import AttributionRecord
from jaxbil.language.attribution.shares import Patched, Totals
from jaxbil.language.circuits.eigenpairs import _AffineTerms, _Block
from jaxbil.language.circuits.faithfulness import Faithfulness, FitCheck
from jaxbil.language.circuits.forms import Activations
from jaxbil.language.circuits.prediction import Refit
from jaxbil.language.circuits.profiles import InputProfiles, Logits, Profile
from jaxbil.language.circuits.record import CircuitAnalysis
from jaxbil.language.circuits.sample import TokenSample
from jaxbil.language.circuits.statistics import FeatureTable
from jaxbil.language.circuits.tally import TallyState
from jaxbil.language.circuits.views import Views
from jaxbil.language.quadratic.approximation import Approximation
from jaxbil.language.quadratic.fit import FitText
from jaxbil.language.quadratic.study import QuadraticAnalysis
from jaxbil.language.training.negation import NegationCheck
from jaxbil.language.training.study import LanguageAnalysis
from jaxbil.storage import records
from jaxbil.storage.identity import fingerprint
from jaxbil.study.registry import STUDIES, config_class

STORED = json.loads((FIXTURES / "stored-names.json").read_text())

RECORDS = {
    "vision: analysis.npz": ClassifierRecord,
    "vision, deep: analysis.npz": DeepRecord,
    "vision, regression: analysis.npz": RegressionRecord,
    "sizes: analysis.npz": SizeRecord,
    "challenge: analysis.npz": ChallengeRecord,
    "masks: analysis.npz": MaskRecord,
    "transfer: analysis.npz": TransferRecord,
    "cp: analysis.npz": CPRecord,
    "grokking: analysis.npz": GrokkingRecord,
    "quadratic: analysis.npz": QuadraticAnalysis,
    "circuits: analysis.npz": CircuitAnalysis,
    "language: analysis.npz": LanguageAnalysis,
    "attribution: analysis.npz": AttributionRecord,
    "checkpoint/prompts-N/shares": Totals,
    "checkpoint/prompts-N/patched-N": Patched,
    "checkpoint/fit/text": FitText,
    "checkpoint/fit/layer-N": Approximation,
    "checkpoint/fit-check": FitCheck,
    "checkpoint/faithfulness": Faithfulness,
    "checkpoint/spectrum-N": _Block,
    "checkpoint/affine": _AffineTerms,
    "checkpoint/refit": Refit,
    "checkpoint/tally": TallyState,
    "checkpoint/sample": TokenSample,
    "checkpoint/features": FeatureTable,
    "checkpoint/scored-profiles-N": Profile,
    "checkpoint/fit-activations": Activations,
    "checkpoint/views": Views,
    "checkpoint/input-profiles": InputProfiles,
    "checkpoint/logits": Logits,
    "checkpoint/negation": NegationCheck,
}


def array_names(kind, name=""):
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return array_names(typing.get_args(kind)[0], name)
    if kind is pd.DataFrame:
        return [f"table/{name}/*"]
    if typing.get_origin(kind) is dict:
        return [f"{name}_*"]
    if not records._is_record(kind):
        return [name]
    hints = typing.get_type_hints(kind)
    fields = records._stored_names(kind, name).items()
    return [found for field, stored in fields for found in array_names(hints[field], stored)]


def settings_fingerprint(case):
    return fingerprint({}, jaxbil.load_transformer(TINY / case).config)[:16]


@pytest.mark.parametrize("place", sorted({*RECORDS, *STORED["records"]}))
def test_a_record_has_the_names_of_its_stored_arrays(place):
    assert array_names(RECORDS[place]) == STORED["records"][place]


@pytest.mark.parametrize("study", sorted({*STUDIES, *STORED["config keys"]}))
def test_a_study_has_its_stored_name_and_keys(study):
    assert sorted(config_class(study).model_fields) == STORED["config keys"][study]


@pytest.mark.parametrize("case", CASES)
def test_a_familys_settings_have_their_stored_fingerprint(case):
    assert settings_fingerprint(case) == STORED["fingerprints"][case]
