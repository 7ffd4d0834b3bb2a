"""Read what a neural network computes from its weights.

The supported names are those below, and those of `jaxbil.plots` and `jaxbil.sweep`.
"""

from importlib.metadata import version

from jaxbil.analysis.explanation import Explanation, explain
from jaxbil.analysis.truncation import truncation_accuracy
from jaxbil.convert.classifier import load_classifier
from jaxbil.convert.saes import load_sae
from jaxbil.convert.stored import save_model
from jaxbil.convert.torch_file import load_torch
from jaxbil.convert.transformer import load_transformer
from jaxbil.data.catalog import load_dataset
from jaxbil.data.dataset import Dataset
from jaxbil.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    InputError,
    JaxbilError,
    NotQuadraticError,
    StorageError,
)
from jaxbil.experiments.classifier.config import ClassifierConfig
from jaxbil.experiments.config_file import load_config
from jaxbil.experiments.run import run_experiment
from jaxbil.experiments.vision.config import Regime, VisionConfig
from jaxbil.models.bilinear_mlp import BilinearMLP
from jaxbil.runs import Runs, load_runs
from jaxbil.tensor.closed_form import explained_share, frobenius_norm, similarity, trace
from jaxbil.tensor.decomposition import decompose
from jaxbil.tensor.interaction import Interaction
from jaxbil.tensor.pairs import Pairs, strongest_interactions
from jaxbil.tensor.spectrum import Spectrum, effective_rank

__version__ = version("jaxbil")

__all__ = [
    "BilinearMLP",
    "CheckpointError",
    "ClassifierConfig",
    "ConfigError",
    "DataError",
    "Dataset",
    "Explanation",
    "InputError",
    "Interaction",
    "JaxbilError",
    "NotQuadraticError",
    "Pairs",
    "Regime",
    "Runs",
    "Spectrum",
    "StorageError",
    "VisionConfig",
    "decompose",
    "effective_rank",
    "explain",
    "explained_share",
    "frobenius_norm",
    "load_classifier",
    "load_config",
    "load_dataset",
    "load_runs",
    "load_sae",
    "load_torch",
    "load_transformer",
    "run_experiment",
    "save_model",
    "similarity",
    "strongest_interactions",
    "trace",
    "truncation_accuracy",
]
