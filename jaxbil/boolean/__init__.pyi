"""Where each public name is defined. None may be that of a submodule, which would replace it once imported."""

from .codes import clause_codes as clause_codes
from .codes import code_statistics as code_statistics
from .codes import column_correlations as column_correlations
from .codes import correlated_pairs as correlated_pairs
from .codes import execution_trace as execution_trace
from .codes import packing_bound as packing_bound
from .codes import sign_patterns as sign_patterns
from .codes import sign_statistics as sign_statistics
from .codes import witnesses as witnesses
from .recovery.recover import agreement as agreement
from .recovery.recover import cascade as cascade
from .recovery.recover import interaction_pairs as interaction_pairs
from .samplers import random_formula as random_formula
from .samplers import sample as sample
