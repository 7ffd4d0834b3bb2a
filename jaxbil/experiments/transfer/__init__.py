"""Transfer between MNIST, EMNIST and USPS, and Quadratic Form Similarity (section 5)."""
