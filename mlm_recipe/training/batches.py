"""Feeds one process its share of each step's rows."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from mlm_recipe.collation.collator import Batch, RunCollator
from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.collation.stream import RowStream
from mlm_recipe.training.budget import Budget


class MicroBatches(Dataset[Batch]):
    """Item i is this process's i-th forward pass of the run. A step's rows are dealt as evenly as can be."""

    def __init__(self, stream: RowStream, collator: RunCollator, budget: Budget, args: Any) -> None:
        self.stream, self.collator, self.plan = stream, collator, budget.batches
        self.passes, self.rank, self.processes = (
            args.gradient_accumulation_steps,
            args.process_index,
            args.world_size,
        )

    def __getitem__(self, item: int) -> Batch:
        step, turn = divmod(item, self.passes)
        rows, share, shares = (
            self.plan.rows(step),
            turn * self.processes + self.rank,
            self.passes * self.processes,
        )
        mine = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares]
        return self.collator.batch(self.stream, mine) if mine else self._blank(rows)

    def _blank(self, rows: range) -> Batch:
        """One row of padding, since a process with no rows must still join the gradient exchange."""
        batch = self.collator.batch(self.stream, rows[:1])
        batch["input_ids"].fill_(self.collator.collator.tokenizer.pad_token_id)
        for name in batch.keys() & {"labels", "next_sentence_label"}:
            batch[name].fill_(UNSCORED)
        return batch


class RunLoader:
    """Starts at whatever step the run has reached, so a resume skips nothing.

    It has no length, which makes the Trainer treat the whole run as one pass.
    """

    def __init__(self, batches: MicroBatches, args: Any, current_step: Callable[[], int]) -> None:
        self.batches, self.args, self.current_step = batches, args, current_step

    def __iter__(self) -> Iterator[Batch]:
        args, passes = self.args, self.batches.passes
        items = range(self.current_step() * passes, args.max_steps * passes)
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=items,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers and args.dataloader_num_workers > 0,
            multiprocessing_context=args.dataloader_multiprocessing_context
            if args.dataloader_num_workers
            else None,
            generator=torch.Generator(),  # or starting it would advance the generator that dropout uses
        )
        return iter(loader)
