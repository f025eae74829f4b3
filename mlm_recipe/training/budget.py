"""Which rows each step reads, and how much of the run's budget is spent."""

import bisect
import math
import time
from typing import Any

import torch

from mlm_recipe.collation.rows import Layout
from mlm_recipe.config.recipe import Recipe

ENDLESS = 10**9  # the step count of a run that the clock ends
# Reading a broadcast clock makes the host wait for an accelerator, so it is not done at every step.
ACCELERATOR_CLOCK_STEPS = 10


class BatchPlan:
    """Steps read consecutive positions of the row stream. No hardware detail enters here.

    A growing batch doubles at even intervals, so that a compiled model meets only a few shapes.
    """

    def __init__(self, size: int, initial_size: int, growth_steps: int, total_rows: int | None) -> None:
        self.size, self.initial_size, self.total_rows = (
            size,
            initial_size,
            total_rows,
        )  # the last step stops there
        doublings = math.ceil(math.log2(size / initial_size)) if growth_steps else 0
        # The steps of each stage, and the rows that its batch lacks.
        self.stages = [
            (
                range(growth_steps * n // doublings, growth_steps * (n + 1) // doublings),
                size - initial_size * 2**n,
            )
            for n in range(doublings)
        ]

    def first_row(self, step: int) -> int:
        lacking = sum(len(range(steps.start, min(steps.stop, step))) * rows for steps, rows in self.stages)
        position = step * self.size - lacking
        return position if self.total_rows is None else min(position, self.total_rows)

    def rows(self, step: int) -> range:
        return range(self.first_row(step), self.first_row(step + 1))


class Budget:
    """Progress in steps or in seconds. `seconds` is the same in every process."""

    def __init__(self, recipe: Recipe, layout: Layout, started: float) -> None:
        total_rows = None
        if recipe.num_train_epochs:
            total_rows = math.ceil(recipe.num_train_epochs * len(layout))
        elif recipe.max_tokens:
            total_rows = math.ceil(recipe.max_tokens * len(layout) / layout.tokens)
        size = recipe.global_batch_size
        assert size is not None
        self.batches = BatchPlan(
            size, min(size, recipe.initial_batch_size or size), recipe.batch_growth_steps or 0, total_rows
        )
        self.max_steps = recipe.max_steps or ENDLESS
        if total_rows is not None:
            self.max_steps = bisect.bisect_left(range(total_rows), total_rows, key=self.batches.first_row)
        self.max_seconds, self.rows_per_epoch = recipe.max_seconds, len(layout)
        self._started = started
        self.seconds = 0.0
        self.setup_seconds: float | None = None  # spent before the first step; the schedule spans the rest

    def resume(self, seconds: float, setup_seconds: float) -> None:
        self._started = time.monotonic() - seconds
        self.seconds, self.setup_seconds = seconds, setup_seconds

    def read_clock(self, step: int, device: Any) -> None:
        seconds = time.monotonic() - self._started
        if torch.distributed.is_initialized():
            if device.type != "cpu" and step % ACCELERATOR_CLOCK_STEPS:
                return
            shared = torch.tensor(seconds, dtype=torch.float64, device=device)
            torch.distributed.broadcast(shared, src=0)
            seconds = shared.item()
        self.seconds = seconds
        if self.setup_seconds is None:
            self.setup_seconds = seconds

    def progress(self, step: int) -> float:
        """From 0 to 1."""
        if self.max_seconds is None:
            return step / self.max_steps
        if self.seconds >= self.max_seconds:
            return 1.0
        setup = self.setup_seconds or 0.0
        return (self.seconds - setup) / (self.max_seconds - setup)

    def epoch(self, step: int) -> float:
        return self.batches.first_row(step) / self.rows_per_epoch
