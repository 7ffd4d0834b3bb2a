"""A file for each family of language models, which `catalog` chooses among."""
