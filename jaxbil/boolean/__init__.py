"""Formulas, samplers and the analyses of Boolean nets. They are plain functions, so they suit any net's weights."""

from jaxbil.boolean.codes import (
    clause_codes,
    code_statistics,
    column_correlations,
    correlated_pairs,
    packing_bound,
    sign_patterns,
    sign_statistics,
    witnesses,
)
from jaxbil.boolean.net import execution_trace
from jaxbil.boolean.recovery.recover import agreement, cascade, interaction_pairs
from jaxbil.boolean.samplers import random_formula, sample

__all__ = [
    "agreement",
    "cascade",
    "clause_codes",
    "code_statistics",
    "column_correlations",
    "correlated_pairs",
    "execution_trace",
    "interaction_pairs",
    "packing_bound",
    "random_formula",
    "sample",
    "sign_patterns",
    "sign_statistics",
    "witnesses",
]
