"""The Boolean study: one grid of formulas and nets, read under one of the paper's topics."""
