"""Bilinear classifiers of images and tables."""
