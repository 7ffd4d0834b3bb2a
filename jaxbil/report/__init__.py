"""Numbers and figures in, one HTML page out. Nothing here computes science."""
