"""What the studies of image classifiers share."""
