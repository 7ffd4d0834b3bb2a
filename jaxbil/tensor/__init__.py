"""Quadratic forms and their spectra."""
