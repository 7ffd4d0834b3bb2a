"""The report's figures, for notebooks. Each function returns a matplotlib figure."""

from jaxbil.drawing import Figure
from jaxbil.plots.boolean import clause_weights
from jaxbil.plots.chains import bond_spectra
from jaxbil.plots.images import eigenvectors, explanation
from jaxbil.plots.language import circuit, correlation
from jaxbil.plots.over_training import spectra_over_training
from jaxbil.plots.regimes import accuracy_vs_rank, losses_and_accuracy, spectra, truncation
from jaxbil.plots.training import sweep_curves
from jaxbil.runs.run import Runs, require_runs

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
