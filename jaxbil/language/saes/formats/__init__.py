"""A reader and a writer for each library's files."""
