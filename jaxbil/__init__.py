"""Read what a neural network computes from its weights.

The supported names are those below, and those of `jaxbil.boolean`, `jaxbil.plots` and `jaxbil.sweep`.
"""

from importlib.metadata import version

from jaxbil import boolean
from jaxbil.analysis.boolean.recovery import recover_formula
from jaxbil.analysis.circuits.circuit import Circuit
from jaxbil.analysis.circuits.interface import Circuits
from jaxbil.analysis.cp_fit import fit_cp
from jaxbil.analysis.eigenimages import localisation, mapped_back
from jaxbil.analysis.explanation import Explanation, explain
from jaxbil.analysis.likeness import eigenvector_similarity, permutation_test, spectrum_similarity
from jaxbil.analysis.masks import adversarial_masks, mask_effect
from jaxbil.analysis.truncation import truncation_accuracy
from jaxbil.convert.classifier import load_classifier
from jaxbil.convert.saes import load_sae
from jaxbil.convert.stored import save_model
from jaxbil.convert.torch_file import load_torch
from jaxbil.convert.transformer import load_transformer
from jaxbil.data.centring import centre_of_mass
from jaxbil.data.dataset import Dataset
from jaxbil.data.loading import load_dataset
from jaxbil.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    InputError,
    JaxbilError,
    NotQuadraticError,
    StorageError,
)
from jaxbil.experiments.boolean.config import BooleanConfig
from jaxbil.experiments.challenge.config import ChallengeConfig
from jaxbil.experiments.circuits.compare import compare_circuits
from jaxbil.experiments.circuits.config import CircuitsConfig
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.config_file import load_config
from jaxbil.experiments.cp.config import CPConfig
from jaxbil.experiments.language.config import LanguageConfig
from jaxbil.experiments.masks.config import MaskConfig
from jaxbil.experiments.noise.config import NoiseConfig
from jaxbil.experiments.run import run_experiment
from jaxbil.experiments.sizes.config import SizeConfig
from jaxbil.experiments.transfer.config import TransferConfig
from jaxbil.experiments.vision.config import Regime, VisionConfig
from jaxbil.logic.formula import Formula
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.models.boolean_net import BooleanNet
from jaxbil.models.cp import CPModel
from jaxbil.runs import Runs, load_runs
from jaxbil.tensor.closed_form import explained_share, frobenius_norm, similarity, trace
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.pairs import Pairs, strongest_interactions
from jaxbil.tensor.spectrum import Spectrum, effective_rank

__version__ = version("jaxbil")

__all__ = [
    "BilinearMLP",
    "BooleanConfig",
    "BooleanNet",
    "CPConfig",
    "CPModel",
    "ChallengeConfig",
    "CheckpointError",
    "Circuit",
    "Circuits",
    "CircuitsConfig",
    "ClassifierConfig",
    "ConfigError",
    "DataError",
    "Dataset",
    "Explanation",
    "Formula",
    "InputError",
    "Interaction",
    "JaxbilError",
    "LanguageConfig",
    "MaskConfig",
    "NoiseConfig",
    "NotQuadraticError",
    "Pairs",
    "Regime",
    "Runs",
    "SizeConfig",
    "Spectrum",
    "StorageError",
    "TransferConfig",
    "VisionConfig",
    "adversarial_masks",
    "boolean",
    "centre_of_mass",
    "compare_circuits",
    "decompose",
    "effective_rank",
    "eigenvector_similarity",
    "explain",
    "explained_share",
    "fit_cp",
    "frobenius_norm",
    "load_classifier",
    "load_config",
    "load_dataset",
    "load_runs",
    "load_sae",
    "load_torch",
    "load_transformer",
    "localisation",
    "mapped_back",
    "mask_effect",
    "permutation_test",
    "recover_formula",
    "run_experiment",
    "save_model",
    "similarity",
    "spectrum_similarity",
    "strongest_interactions",
    "trace",
    "truncation_accuracy",
]
