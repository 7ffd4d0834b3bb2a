"""Formulas, samplers and the analyses of Boolean nets. They are plain functions, so they suit any net's weights."""

from jaxbil.analysis.boolean.cascade import cascade
from jaxbil.analysis.boolean.codes import (
    clause_codes,
    code_statistics,
    column_correlations,
    correlated_pairs,
    packing_bound,
    sign_patterns,
    sign_statistics,
    witnesses,
)
from jaxbil.analysis.boolean.oracle import execution_trace
from jaxbil.analysis.boolean.recovery import agreement, interaction_pairs
from jaxbil.data.samplers import sample
from jaxbil.logic.families import random_formula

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
