"""Tokens become sequences, sequences get targets, and targets are corrupted."""
