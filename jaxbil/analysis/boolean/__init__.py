"""What a Boolean net computes, read from its weights."""
