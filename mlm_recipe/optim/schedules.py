"""The stock learning-rate shapes, laid over a budget of steps or of seconds."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import RecipeError, summary

CLOCK_TICKS = 100_000  # a time budget is this many imaginary steps
DEFAULT_DECAY_SHARE = 0.5


def learning_rate_factor(
    recipe: Recipe, max_steps: int, progress: Callable[[int], float]
) -> Callable[[int], float]:
    """From a step to the share of the peak learning rate. `progress` is the share of the budget spent."""
    if recipe.max_seconds is None:
        return stock_shape(recipe, max_steps)
    ramp = recipe.warmup_steps if recipe.warmup_steps >= 1 else 0  # real steps, so not part of the shape
    shape = stock_shape(recipe.replace(warmup_steps=0) if ramp else recipe, CLOCK_TICKS)
    return lambda step: shape(int(progress(step) * CLOCK_TICKS)) * (min(1, step / ramp) if ramp else 1)


def stock_shape(recipe: Recipe, steps: int) -> Callable[[int], float]:
    def in_steps(amount: float) -> int:
        return int(amount) if amount >= 1 else math.ceil(amount * steps)

    warmup, settings = in_steps(recipe.warmup_steps), dict(recipe.lr_scheduler_kwargs)
    if recipe.lr_scheduler_type == "warmup_stable_decay":
        decay = in_steps(DEFAULT_DECAY_SHARE if recipe.decay_steps is None else recipe.decay_steps)
        settings.setdefault("num_decay_steps", max(0, min(decay, steps - warmup)))
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=recipe.learning_rate or 1.0)
    try:
        if settings and recipe.lr_scheduler_type.startswith("constant"):
            raise ValueError("it takes none")
        return get_scheduler(recipe.lr_scheduler_type, stand_in, warmup, steps, settings).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        raise RecipeError(
            f"lr_scheduler_kwargs do not suit {recipe.lr_scheduler_type}: {summary(error)}. Correct them."
        ) from None
