"""Circuits in a bilinear transformer that was trained elsewhere."""
