"""The Trainer subclass and what it needs: batches, optimizers, schedules and checkpoints."""
