"""Boolean formulas: their meaning, their text, and random families of them."""
