"""Adversarial masks from the weights, against random ones (Figure 10)."""
