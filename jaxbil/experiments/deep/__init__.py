"""The measures and the page of classifiers with several layers, which the vision and classifier studies share."""
