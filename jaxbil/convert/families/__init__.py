"""A converter for each family of language models. `catalog` chooses among those of Hugging Face."""
