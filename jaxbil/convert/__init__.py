"""Other libraries' files in, our models out. Nothing here imports torch."""
