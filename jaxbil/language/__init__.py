"""Language models: running them, and finding out what their MLPs compute."""
