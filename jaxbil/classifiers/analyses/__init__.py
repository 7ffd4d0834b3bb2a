"""Models and arrays in, numbers out."""
