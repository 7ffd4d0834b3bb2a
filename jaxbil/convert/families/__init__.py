"""A converter for each family of Hugging Face models."""
