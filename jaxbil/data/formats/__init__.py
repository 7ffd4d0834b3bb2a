"""A reader per file format. Each gives the `Examples` from which `assemble` makes a data set."""
