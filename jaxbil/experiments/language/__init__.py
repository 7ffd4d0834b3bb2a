"""A tokenizer, a bilinear transformer and SAEs, trained on the user's text and then analysed."""
