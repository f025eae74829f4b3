"""A recipe and a workload become a frozen plan."""
