"""The study behind language.py: a tokenizer, a bilinear transformer and SAEs, trained and then analysed."""
