"""Runs a model over held-out batches, during training or after it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import DistributedType

from mlm_recipe.collation.held_out import FixedBatches, MaskedSequences
from mlm_recipe.collation.masking import Masker
from mlm_recipe.collation.sampler import ShuffledStream
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training.metrics import Tally, count_tokens


class HeldOutPass:
    """Each sequence counts once."""

    def __init__(
        self,
        model: PretrainingModel,
        is_ordinary: torch.Tensor,
        pad_id: int,
        batch_size: int,
        device: torch.device | str,
        autocast: Callable[[], Any],
        accelerator: Any = None,
    ) -> None:
        self.model, self.batch_size, self.device = model, batch_size, device
        self.autocast, self.accelerator = autocast, accelerator
        self.is_ordinary, self.pad_id = is_ordinary, pad_id

    @torch.no_grad()
    def totals(self, data: FixedBatches) -> dict[str, float]:
        tally, size, accelerator = Tally(), self.batch_size, self.accelerator
        rank, processes = (accelerator.process_index, accelerator.num_processes) if accelerator else (0, 1)
        is_sharded = accelerator is not None and accelerator.distributed_type == DistributedType.FSDP
        was_training = self.model.training
        self.model.eval()
        for first in range(0, len(data), size * processes):
            mine = range(len(data))[first + size * rank :][:size]
            if mine or is_sharded:  # every process must help to gather a sharded layer
                batch = data.batch(mine or range(1))
                inputs = {name: value.to(self.device) for name, value in batch.items()}
                with self.autocast():
                    sums = self.model(**inputs)["sums"]
                tally.add(sums | count_tokens(batch, self.is_ordinary, self.pad_id) if mine else {})
        self.model.train(was_training)
        return tally.totals(accelerator)

    def text_totals(self, streams: Sequence[ShuffledStream], masker: Masker) -> dict[str, float]:
        """For a text's `held_out_streams`. Its pairs score only the pair head."""
        totals, *pairs = (self.totals(MaskedSequences(stream, masker)) for stream in streams)
        return totals | {name: each[name] for each in pairs for name in each if name.startswith("pair_")}
