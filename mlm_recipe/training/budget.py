"""Which rows each step reads, and how much of the run's budget is spent."""

import bisect
import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from mlm_recipe.collation.rows import Layout
from mlm_recipe.config.recipe import Recipe

ENDLESS = 10**9  # the step count of a run that the clock ends
# Reading a broadcast clock makes the host wait for an accelerator, so it is not done at every step.
ACCELERATOR_CLOCK_STEPS = 10


@dataclass(frozen=True)
class BatchPlan:
    """Steps read consecutive positions of the row stream. No hardware detail enters here."""

    size: int
    total_rows: int | None = None  # the last step stops here

    def first_row(self, step: int) -> int:
        position = step * self.size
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
        assert recipe.global_batch_size is not None
        self.batches = BatchPlan(recipe.global_batch_size, total_rows)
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
