"""Between other libraries' files and our models. Nothing here imports torch."""
