"""Bilinear image classifiers under noise and weight decay."""
