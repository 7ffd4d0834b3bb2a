"""CP models: a rank sweep, pruning, and their factors against dense eigenvectors (section 6)."""
