"""All that is settled for a run before its trainer is made."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlm_recipe.collation.run_data import Feed, HeldOut
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.planning.budget import Budget
from mlm_recipe.training.checkpoints import Checkpoint
from mlm_recipe.training.distributed import Team


@dataclass(frozen=True)
class RunParts:
    recipe: Recipe
    budget: Budget
    feed: Feed
    held_out: list[HeldOut]
    tokenizer: Any
    token_counts: np.ndarray
    baseline: float  # the loss of word frequencies
    checks_word_order: bool
    expected_tokens: float
    flops_per_token: float  # expected over the run
    top_speed: float  # one process's best rate of floating-point operations
    team: Team
    checkpoint: Checkpoint | None  # whose weights the model already has
