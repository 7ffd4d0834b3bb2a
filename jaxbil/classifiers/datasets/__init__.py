"""Labelled data. `loading` picks a reader, and `assemble` makes a data set of the examples that it reads."""
