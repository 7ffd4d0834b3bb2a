"""CP classifiers, and reading a `BilinearMLP` from other people's checkpoints."""
