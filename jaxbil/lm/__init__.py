"""Language models, composed of parts whose activations can be read and edited at hook points."""
