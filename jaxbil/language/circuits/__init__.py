"""Circuits in one MLP: found from its quadratic form, and checked on text."""
