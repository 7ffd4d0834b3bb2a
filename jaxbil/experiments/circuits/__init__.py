"""Circuits in a language model that was trained elsewhere."""
