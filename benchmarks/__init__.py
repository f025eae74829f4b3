"""Measurements of speed and quality, each beside its baseline in the same run."""
