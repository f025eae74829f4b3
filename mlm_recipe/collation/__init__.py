"""Tokens become rows, rows get targets, and targets are corrupted."""
