"""Loads, trains and extends tokenizers, and turns text into ids."""
