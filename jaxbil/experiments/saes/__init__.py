"""Top-k SAEs around one MLP of any language model: a step that studies share, and no study itself."""
