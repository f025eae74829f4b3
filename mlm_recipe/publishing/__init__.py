"""Tells others about a run: its report, its model card, experiment trackers and the Hub."""
