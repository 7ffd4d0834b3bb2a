"""The vision analysis and report for a classifier that was trained elsewhere."""
