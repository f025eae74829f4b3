"""A YAML recipe plus flags becomes one checked object. Nothing here imports torch."""
