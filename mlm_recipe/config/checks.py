"""Refuses values that are out of range or contradict each other."""

import io
import math
import operator
from typing import Any

from mlm_recipe.config.recipe import BUDGET_KEYS, OPTIONS, RECIPE_VERSION, Recipe, corruption_shares
from mlm_recipe.config.values import coerce
from mlm_recipe.messages import RecipeError

COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
TOKENIZER_TRAINING_KEYS = ("tokenizer_type", "vocab_size", "lowercase")


def check_recipe(recipe: Recipe) -> None:
    _check_ranges(recipe)
    _check_sources(recipe)
    _check_schedule(recipe)
    corruption_shares(recipe.mask_replace_prob, recipe.random_replace_prob)
    corruption_shares(recipe.eval_mask_replace_prob, recipe.eval_random_replace_prob, "eval_")
    if recipe.recipe_version > RECIPE_VERSION:
        raise RecipeError(
            f"This recipe has recipe_version {recipe.recipe_version}, and this mlm-recipe reads up to "
            f"{RECIPE_VERSION}. Upgrade mlm-recipe."
        )
    if (recipe.initial_batch_size or 0) > (recipe.global_batch_size or math.inf):
        raise RecipeError(
            "initial_batch_size is above global_batch_size, and a batch can only grow. Lower it."
        )
    if recipe.muon_learning_rate is not None and recipe.optim != "muon":
        raise RecipeError(f"muon_learning_rate does nothing with optim {recipe.optim}. Remove one of them.")
    if "optim_args" in recipe.trainer_options and recipe.optim in ("muon", "lamb"):
        raise RecipeError(f"optim {recipe.optim} takes no optim_args. Remove them.")


def checked_value(key: str, value: Any) -> Any:
    """A value of the key's type and in its range."""
    value = coerce(key, value, OPTIONS[key].type)
    bounds = {word: bound for word, bound in OPTIONS[key].metadata["bounds"].items() if bound is not None}
    if value is not None and not all(COMPARISONS[word](value, bound) for word, bound in bounds.items()):
        wanted = " and ".join(f"{word} {bound}" for word, bound in bounds.items())
        raise RecipeError(f"{key} must be {wanted}, not {value:g}.")
    if key.endswith("_steps") and value is not None and value > 1 and value != int(value):
        raise RecipeError(f"{key} must be a whole number of steps or a share below 1, not {value:g}.")
    return value


def _check_ranges(recipe: Recipe) -> None:
    for key in OPTIONS:
        checked_value(key, getattr(recipe, key))
    for key, value in recipe.trainer_options.items():
        least = 1 if key in ("dataloader_prefetch_factor", "ddp_bucket_cap_mb", "ddp_timeout") else 0
        if isinstance(value, int | float) and value < least:
            raise RecipeError(f"{key} must be at least {least}, not {value:g}.")


def _check_sources(recipe: Recipe) -> None:
    rivals = [("train_files", "dataset_name"), BUDGET_KEYS]
    rivals += [("tokenizer_name", key) for key in TOKENIZER_TRAINING_KEYS]
    for keys in rivals:
        given = [key for key in keys if getattr(recipe, key) is not None]
        if len(given) > 1:
            raise RecipeError(f"{' and '.join(given)} cannot be set together. Keep one of them.")
    if recipe.dataset_config_name and not recipe.dataset_name:
        raise RecipeError("dataset_config_name needs a dataset_name. Add one, or remove the key.")
    try:
        io.TextIOWrapper(io.BytesIO(), recipe.encoding or "utf-8")
    except LookupError:
        raise RecipeError(
            f"encoding '{recipe.encoding}' is unknown. Try cp1252, latin-1 or utf-16."
        ) from None


def _check_schedule(recipe: Recipe) -> None:
    if recipe.decay_steps is None:
        return
    if recipe.lr_scheduler_type != "warmup_stable_decay":
        raise RecipeError("decay_steps needs lr_scheduler_type warmup_stable_decay. Remove one of them.")
    if recipe.decay_steps >= 1 and recipe.max_seconds:
        raise RecipeError("With max_seconds the last step is not known. Give decay_steps as a share below 1.")
