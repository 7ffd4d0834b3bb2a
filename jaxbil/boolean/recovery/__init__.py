"""The formula back from a trained net. `recover` chooses among the methods."""
