"""Stacks of bilinear layers, read as trees. All that is measured on them is computed on the host, in float64."""
