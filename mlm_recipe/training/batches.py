"""Feeds one process its share of each step's rows."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from mlm_recipe.collation.masking import UNSCORED, Batch, Masker
from mlm_recipe.collation.sampler import Stream
from mlm_recipe.machine import follow_parent
from mlm_recipe.messages import RecipeError
from mlm_recipe.planning.budget import Budget, Lesson
from mlm_recipe.training.stopping import SIGNALS

Portion = tuple[Lesson, int]  # and which of the step's forward passes, counted over all processes


class MicroBatches(Dataset[Batch]):
    """A step's rows are dealt to its forward passes as evenly as can be."""

    def __init__(self, streams: Mapping[int, Stream], masker: Masker, pad_id: int, shares: int) -> None:
        self.streams, self.masker, self.pad_id, self.shares = streams, masker, pad_id, shares

    def __getitem__(self, portion: Portion) -> Batch:
        (length, rows, rate), share = portion
        mine = rows[len(rows) * share // self.shares : len(rows) * (share + 1) // self.shares]
        batch = self.masker.batch(self.streams[length].read(mine or rows[:1]), rate)
        if not mine:  # one row of padding, since a process with no rows must still join the gradient exchange
            batch["input_ids"].fill_(self.pad_id)
            for name in batch.keys() & {"labels", "next_sentence_label"}:
                batch[name].fill_(UNSCORED)
        return batch


def _start_worker(_number: int) -> None:
    follow_parent(*SIGNALS)  # a launcher signals the workers too, while the run still needs them


class RunLoader:
    """Starts at whatever step the run has reached, so a resume skips nothing.

    It has no length, which makes the Trainer treat the whole run as one pass.
    """

    def __init__(
        self, batches: MicroBatches, budget: Budget, args: Any, current_step: Callable[[], int]
    ) -> None:
        self.batches, self.budget, self.args, self.current_step = batches, budget, args, current_step
        self.waited = 0.0  # seconds
        self._reading: Generator[Batch, None, None] | None = None

    def _portions(self) -> Iterator[Portion]:
        """Made in this process, since under a time budget a lesson depends on the clock."""
        args = self.args
        for step in range(self.current_step(), args.max_steps):
            lesson = self.budget.lesson(step)
            self.batches.streams[lesson.length].advance(lesson.sequences)
            for share in range(args.process_index, self.batches.shares, args.world_size):
                yield lesson, share

    def __iter__(self) -> Iterator[Batch]:
        self._reading = self._read()
        return self._reading

    def close(self) -> None:
        """Ends the workers, which no signal does."""
        if self._reading is not None:
            self._reading.close()

    def _read(self) -> Generator[Batch, None, None]:
        args, workers = self.args, self.args.dataloader_num_workers
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=self._portions(),
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers and workers > 0,
            multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
            worker_init_fn=_start_worker,
        )
        try:
            batches = iter(loader)
            while True:
                asked, batch = time.monotonic(), next(batches, None)
                self.waited += time.monotonic() - asked
                if batch is None:
                    return
                yield batch
        except RecipeError as error:  # from a worker, it comes wrapped in that worker's traceback
            raise RecipeError(str(error).rpartition("RecipeError: ")[2].strip()) from None
