"""Arrays in, named arrays out."""
