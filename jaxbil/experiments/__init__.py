"""The studies: each has a typed config, a task, measurements, claims and a page."""
