"""The studies of classifiers. A small one is one file, and `images` has what they share."""
