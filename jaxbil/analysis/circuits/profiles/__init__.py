"""What the explorer says of every feature, computed from a sample of the text."""
