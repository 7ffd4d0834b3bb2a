"""Boolean nets: one grid of formulas and nets, read under one of the paper's topics."""
