"""The formula back from a trained net. `recover` chooses among `by_queries`, `from_weights` and `from_codes`.

Throughout, clauses are rows of signs, as in `Formula.signs`.
"""

WIDEST = 4  # literals in a clause, unless the weights lead straight to a wider one
FIRST_LOOK = 20  # clauses, after which a method chooses between a DNF and a CNF
MOST_FOUND = 128  # clauses
