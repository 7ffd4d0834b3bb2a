"""A task whose answer is known: is the image like one target, or like its complement? (Figures 8 and 9)."""
