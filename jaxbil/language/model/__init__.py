"""Transformers of every family, made of parts whose activations can be read and edited at hook points."""
