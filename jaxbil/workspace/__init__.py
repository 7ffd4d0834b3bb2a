"""A run folder: its files, what identifies its run, who may write it, and its stages."""
