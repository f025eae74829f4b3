"""A device that runs out of memory gets smaller micro-batches, which leave the experiment as it is."""

from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from mlm_recipe.collation.packing import Sequences
from mlm_recipe.corpus.tokenization.tokenizer import ordinary_table
from mlm_recipe.messages import RecipeError, count, log
from mlm_recipe.planning.plan import Plan
from mlm_recipe.training.distributed import ProcessGroup

LATER_COPIES = 3  # of the weights: summed gradients, and an optimizer's two moments


class DoesNotFit(torch.OutOfMemoryError):
    """Raised in every process at once."""


def smaller_plan(plan: Plan, error: torch.OutOfMemoryError) -> Plan:
    """One process can start again at any step. Several can only if they all know of the error."""
    is_alone = plan.hardware.processes == 1
    size = max(plan.micro_batch_size, plan.eval_batch_size if is_alone else 0)
    if size == 1 or not (is_alone or isinstance(error, DoesNotFit)):
        fix = "Add --gradient_checkpointing, or shrink the model or max_seq_length"
        if size > 1:
            fix = f"Run it again with --per_device_train_batch_size {size // 2}, for the same experiment"
        raise RecipeError(
            f"The device ran out of memory with {count(size, 'sequence')} in a micro-batch. {fix}."
        ) from None
    log.warning(
        f"The device ran out of memory. Going on with at most {count(size // 2, 'sequence')} "
        "in a micro-batch."
    )
    return plan.within(size // 2)


class MemoryProbe(TrainerCallback):
    """Tries the largest micro-batch before the first step, while all processes can still agree."""

    def __init__(self, trainer: Any, plan: Plan, group: ProcessGroup) -> None:
        self.trainer, self.plan, self.group = trainer, plan, group

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not all(self.group.gather(self._fits(model))):
            raise DoesNotFit

    def _fits(self, model: Any) -> bool:
        """It changes no weight and no gradient."""
        recipe, size = self.plan.recipe, self.plan.micro_batch_size
        collator, accelerator = self.trainer.data_collator, self.trainer.accelerator
        ids = np.resize(np.flatnonzero(ordinary_table(collator.tokenizer)), (size, recipe.max_seq_length))
        positions = np.tile(np.arange(recipe.max_seq_length), (size, 1))
        full = Sequences(
            ids, np.ones_like(ids), positions, np.arange(size), opens_word=np.ones(ids.shape, dtype=bool)
        )
        full.nearby_ids = ids
        if recipe.pair_task != "none":
            full.pair_labels = np.zeros(size, dtype=np.int64)
        batch = collator(full, max(recipe.masking_probability(0), recipe.masking_probability(1)))
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            _reserved = [torch.empty_like(weight) for weight in weights * LATER_COPIES]
            inputs = {name: value.to(accelerator.device) for name, value in batch.items()}
            with accelerator.autocast():
                loss = model.train()(**inputs)["loss"]
            torch.autograd.grad(loss, weights, allow_unused=True)
        except torch.OutOfMemoryError:
            return False
        return True
