"""What a recipe's run adds to the Trainer."""
