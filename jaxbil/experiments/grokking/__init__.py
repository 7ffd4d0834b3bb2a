"""Modular addition: a net that first memorises, and with weight decay then finds the rule."""
