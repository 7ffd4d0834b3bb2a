"""Circuits in one MLP of a bilinear transformer: found from the weights, and checked on activations."""
