"""Which sequences each step reads, and how much of the run's budget is spent."""

import bisect
import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from mlm_recipe.collation.sampler import Stream
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.training.checkpoints import Progress
from mlm_recipe.training.distributed import Team

ENDLESS = 10**9  # the step count of a run that the clock ends
ROUNDING = 1e-12  # shares such as 0.1 + 0.2 must not end a step late


class BatchPlan:
    """Steps read consecutive positions of the sequence stream. No hardware detail enters here.

    A growing batch doubles at even intervals, so that a compiled model meets only a few shapes.
    """

    def __init__(self, size: int, initial_size: int, growth_steps: int) -> None:
        self.size, self.initial_size = size, initial_size
        self.total_sequences: int | None = None  # the last step stops there
        self.resumed_at = (
            0,
            0,
        )  # a step and its first sequence; the step before may have ended a smaller budget
        doublings = math.ceil(math.log2(size / initial_size)) if growth_steps else 0
        # The steps of each stage, and the sequences that its batch lacks.
        self.stages = [
            (
                range(growth_steps * n // doublings, growth_steps * (n + 1) // doublings),
                size - initial_size * 2**n,
            )
            for n in range(doublings)
        ]

    def _rows_in(self, steps: int) -> int:
        lacking = sum(
            len(range(stage.start, min(stage.stop, steps))) * sequences for stage, sequences in self.stages
        )
        return steps * self.size - lacking

    def first_row(self, step: int) -> int:
        position, (resumed, sequence) = self._rows_in(step), self.resumed_at
        position -= (self._rows_in(resumed) - sequence) * (step >= resumed)
        return position if self.total_sequences is None else min(position, self.total_sequences)

    def sequences(self, step: int) -> range:
        return range(self.first_row(step), self.first_row(step + 1))


class Lesson(NamedTuple):
    """All that a step's batch depends on, beside the corpus and the recipe."""

    length: int
    sequences: range  # positions in the stream of that length
    rate: float


class Budget:
    """Progress in steps or in seconds. `seconds` is the same in every process."""

    def __init__(
        self, recipe: Recipe, streams: Mapping[int, Stream], started: float, resumed: Progress | None = None
    ) -> None:
        self.recipe, self.streams, self.phases = recipe, streams, recipe.phases
        size = recipe.global_batch_size
        assert size is not None
        self.batches = BatchPlan(
            size, min(size, recipe.initial_batch_size or size), recipe.batch_growth_steps or 0
        )
        self.max_steps, self.max_seconds = recipe.max_steps or ENDLESS, recipe.max_seconds
        if resumed is not None:
            self.batches.resumed_at = resumed.step, resumed.rows
        if recipe.num_train_epochs or recipe.max_tokens:
            self._count_steps()
        # The step at which each sequence length began. The clock can decide them, so checkpoints keep them.
        self.length_changes = [(0, self.phases[0][0])]
        self._started = started
        self.seconds = 0.0
        self.setup_seconds: float | None = None  # spent before the first step; the schedule spans the rest
        if resumed is not None:
            self.length_changes = list(resumed.length_changes)
            self.resume(resumed.seconds, resumed.setup_seconds)

    def _count_steps(self) -> None:
        def rows_needed(length: int) -> float:
            stream = self.streams[length]
            return len(stream) * (
                self.recipe.num_train_epochs or (self.recipe.max_tokens or 0) / stream.tokens
            )

        def is_enough(steps: int) -> bool:
            return (
                sum(sequences / rows_needed(length) for length, sequences in self._phase_rows(steps).items())
                >= 1 - 1e-15
            )

        self.max_steps = bisect.bisect_left(range(2**50), True, key=is_enough)
        if len(self.phases) == 1:
            self.batches.total_sequences = math.ceil(rows_needed(self.phases[0][0]) * (1 - 1e-15))

    def _phase_rows(self, steps: int) -> dict[int, int]:
        """By length, in a run of that many steps."""
        ends = [self.batches.first_row(math.ceil(min(1, end - ROUNDING) * steps)) for _, end in self.phases]
        return {
            length: end - start
            for (length, _), (start, end) in zip(self.phases, itertools.pairwise([0, *ends]), strict=True)
        }

    def planned_tokens(self) -> float | None:
        """Not known under a time budget."""
        sequences = {} if self.max_seconds else self._phase_rows(self.max_steps)
        return (
            sum(
                n * self.streams[length].tokens / len(self.streams[length]) for length, n in sequences.items()
            )
            or None
        )

    def lesson(self, step: int) -> Lesson:
        """Steps are asked for in order."""
        progress = self.progress(step)
        length = next(length for length, end in self.phases if progress < end - ROUNDING)
        if length != self.length_changes[-1][1]:
            self.length_changes.append((step, length))
        first = self._rows_read(step)[length]
        return Lesson(
            length,
            range(first, first + len(self.batches.sequences(step))),
            self.recipe.masking_probability(progress),
        )

    def _rows_read(self, step: int) -> Counter[int]:
        """Before the step, by length."""
        sequences: Counter[int] = Counter()
        for (start, length), (end, _) in itertools.pairwise([*self.length_changes, (step, 0)]):
            sequences[length] += self.batches.first_row(min(end, step)) - self.batches.first_row(
                min(start, step)
            )
        return sequences

    def resume(self, seconds: float, setup_seconds: float) -> None:
        self._started = time.monotonic() - seconds
        self.seconds, self.setup_seconds = seconds, setup_seconds

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def read_clock(self, team: Team, stop_signal: int = 0) -> int:
        """One exchange settles both the time and whether any process was told to stop."""
        self.seconds, signal = team.largest(time.monotonic() - self._started, stop_signal)
        if self.setup_seconds is None:
            self.setup_seconds = self.seconds
        return int(signal)

    def progress(self, step: int) -> float:
        """From 0 to 1."""
        if self.max_seconds is None:
            return step / self.max_steps
        if self.seconds >= self.max_seconds:
            return 1.0
        setup = self.setup_seconds or 0.0
        return (self.seconds - setup) / (self.max_seconds - setup)

    def epoch(self, step: int) -> float:
        return sum(
            sequences / len(self.streams[length]) for length, sequences in self._rows_read(step).items()
        )
