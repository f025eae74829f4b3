"""Scores a saved model with stock classes alone, so that no code of the product scores its own result."""
