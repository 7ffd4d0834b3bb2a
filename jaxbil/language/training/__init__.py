"""The study behind language.py: a tokenizer, transformers and their SAEs, trained and then analysed."""
