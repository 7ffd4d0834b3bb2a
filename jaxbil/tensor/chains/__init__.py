"""Stacks of bilinear layers, read as trees. All that is measured on them is computed on the host, in float64.

Each module builds on those before it: `centred`, `passes`, `chain`, and then `class_tree` and `similarity`.
"""
