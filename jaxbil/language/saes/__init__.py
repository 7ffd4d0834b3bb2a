"""Sparse autoencoders and transcoders: the model, other libraries' formats, and the trainer."""
