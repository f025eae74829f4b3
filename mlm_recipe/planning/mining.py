"""Whether an adapting run is long enough to learn new words. This is settled before the text is tokenised."""

import math
from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.tokenization.trainer import CHARACTERS_PER_TOKEN
from mlm_recipe.models.backbones import shape_of
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.planning.planner import (
    BASE_BATCH_TOKENS,
    CANDIDATES_PER_WIDTH,
    DEFAULT_SECONDS,
    stated_batch_size,
)

# In a shorter run, half-learned words serve worse than their old pieces. A wider model has more to lose.
FEWEST_TOKENS, BASE_WIDTH = 2e6, 128


def can_learn_words(recipe: Recipe, configs: list[Any], hardware: Hardware, text_bytes: int) -> bool:
    """`text_bytes` is 0 where it is not known."""
    width = shape_of(configs[0]).width
    flops = recipe.main_objective.flops_per_token(
        configs, recipe.max_seq_length, 2 * CANDIDATES_PER_WIDTH * width
    )
    tokens: float
    if recipe.max_steps:
        sequences = stated_batch_size(recipe, hardware.processes)
        tokens = recipe.max_steps * (sequences * recipe.max_seq_length if sequences else BASE_BATCH_TOKENS)
    elif recipe.num_train_epochs:
        tokens = recipe.num_train_epochs * (text_bytes or math.inf) / CHARACTERS_PER_TOKEN
    else:
        speed = hardware.step_flops_per_second(width)
        operations = recipe.max_flops or speed * (recipe.max_seconds or DEFAULT_SECONDS)
        tokens = recipe.max_tokens or operations / flops
    return bool(tokens >= FEWEST_TOKENS * (width / BASE_WIDTH) ** 0.5)
