"""Finds where sentences, words and collocations start."""
