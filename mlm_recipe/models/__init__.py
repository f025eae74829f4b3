"""A stock backbone with its heads and summed losses."""
