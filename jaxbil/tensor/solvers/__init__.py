"""Eigensolvers. Each takes unit-scale factors and yields solved chunks of outputs."""
