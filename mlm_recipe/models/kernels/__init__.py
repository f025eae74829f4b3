"""Faster ways to compute what the stock modules do. They change no weight and no saved file."""
