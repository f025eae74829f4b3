"""Writes files so that nothing is left half done, and nothing of the user's is lost."""
