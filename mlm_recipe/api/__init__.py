"""The public functions. Each loads torch only once it has work for it."""
