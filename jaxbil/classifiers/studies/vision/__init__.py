"""The vision study: classifiers of one layer or of several, under noise and weight decay. Start at `study`."""
