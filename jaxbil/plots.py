"""The report's figures, for notebooks. Each function returns a matplotlib figure."""

from jaxbil.boolean.figures import clause_weights
from jaxbil.classifiers.figures.images import eigenvectors, explanation
from jaxbil.classifiers.figures.over_training import bond_spectra, spectra_over_training
from jaxbil.classifiers.figures.regimes import accuracy_vs_rank, losses_and_accuracy, spectra, truncation
from jaxbil.language.circuits.pages.figures import circuit, correlation
from jaxbil.report.drawing import Figure
from jaxbil.study.curves import sweep_curves
from jaxbil.study.runs import Runs, require_runs

__all__ = [
    "accuracy_vs_rank",
    "bond_spectra",
    "circuit",
    "clause_weights",
    "correlation",
    "eigenvectors",
    "explanation",
    "spectra",
    "spectra_over_training",
    "training_curves",
    "truncation",
]


def training_curves(runs: Runs) -> Figure:
    """The loss and each metric after each epoch: for each setting, the mean over seeds inside their range."""
    require_runs(runs)
    if runs.results["experiment"] in ("vision", "noise"):  # these draw from their saved numbers alone
        return losses_and_accuracy(runs)
    return sweep_curves(runs.snapshot)
