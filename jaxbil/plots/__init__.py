"""The report's figures, for notebooks. Each function returns a matplotlib figure."""

from jaxbil.plots.boolean import clause_weights
from jaxbil.plots.chains import bond_spectra
from jaxbil.plots.images import eigenvectors, explanation
from jaxbil.plots.language import circuit, correlation
from jaxbil.plots.over_training import spectra_over_training
from jaxbil.plots.regimes import accuracy_vs_rank, spectra, truncation
from jaxbil.plots.training import training_curves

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
