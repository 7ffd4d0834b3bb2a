"""What input noise does to accuracy, rank and eigenvectors (Figures 3 and 7)."""
