"""The pages on circuits, which are drawn from a run's stored numbers alone."""
