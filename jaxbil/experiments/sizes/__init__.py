"""Eigenvectors across seeds, and truncation, as models grow (Figure 2)."""
