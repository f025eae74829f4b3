"""Finds out before the first step whether a forward pass fits, while all processes can still agree."""

from typing import Any

import numpy as np
import torch

from mlm_recipe.collation.masking import Masker
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.models.pretraining import PretrainingModel

LATER_COPIES = 3  # of the weights: summed gradients, and an optimizer's two moments


class DoesNotFit(torch.OutOfMemoryError):
    """Raised in every process at once."""


def pass_fits(model: PretrainingModel, masker: Masker, recipe: Recipe, rows: int, accelerator: Any) -> bool:
    """Tries the longest rows at the highest rate. It changes no weight and no gradient."""
    shape = (rows, recipe.max_seq_length)
    ids, positions = np.resize(masker.replacements, shape), np.tile(np.arange(shape[1]), (rows, 1))
    full = Sequences(
        ids, np.ones_like(ids), positions, np.arange(rows), opens_word=np.ones(shape, dtype=bool)
    )
    batch = masker.batch(full, max(recipe.masking_probability(0), recipe.masking_probability(1)))
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        _reserved = [torch.empty_like(weight) for weight in weights * LATER_COPIES]
        with accelerator.autocast():
            loss = model.train()(**{name: value.to(accelerator.device) for name, value in batch.items()})[
                "loss"
            ]
        torch.autograd.grad(loss, weights, allow_unused=True)
    except torch.OutOfMemoryError:
        return False
    return True
