"""Refuses keys that contradict each other."""

import io
import math
from collections.abc import Collection, Mapping
from typing import Any

from mlm_recipe.config.keys import checked_value
from mlm_recipe.config.objectives import main_classes
from mlm_recipe.config.recipe import BUDGET_KEYS, DATASET_KEYS, OPTIONS, Recipe, corruption_shares
from mlm_recipe.messages import RecipeError, log

TOKENIZER_TRAINING_KEYS = ("tokenizer_type", "vocab_size", "lowercase")


def check_recipe(recipe: Recipe) -> None:
    _check_objectives(recipe)
    _warn_of_idle_keys(recipe)
    _check_phases(recipe)
    check_text(recipe)
    _check_starting_point(recipe)
    _check_schedule(recipe)
    if (recipe.initial_batch_size or 0) > (recipe.global_batch_size or math.inf):
        raise RecipeError(
            "initial_batch_size is above global_batch_size, and a batch can only grow. Lower it."
        )
    if (
        recipe.metric_for_best_model or recipe.greater_is_better is not None
    ) and not recipe.load_best_model_at_end:
        raise RecipeError(
            "metric_for_best_model and greater_is_better need load_best_model_at_end. Add that."
        )
    if recipe.muon_learning_rate is not None and recipe.optim != "muon":
        raise RecipeError(f"muon_learning_rate does nothing with optim {recipe.optim}. Remove one of them.")
    if recipe.embedding_updates == "spelling" and recipe.optim != "muon":
        raise RecipeError(
            f"embedding_updates spelling needs optim muon, not {recipe.optim}. Remove one of them."
        )
    if "optim_args" in recipe.trainer_options and recipe.optim in ("muon", "lamb"):
        raise RecipeError(f"optim {recipe.optim} takes no optim_args. Remove them.")


def recipe_from_arguments(arguments: Mapping[str, Any], unchecked: Collection[str]) -> Recipe:
    """From those of a function's arguments that are recipe keys."""
    keys = {key: value for key, value in arguments.items() if key in OPTIONS}
    checked = {key: checked_value(key, value) for key, value in keys.items() if key not in unchecked}
    recipe = Recipe(**keys | checked)
    _check_objectives(recipe)
    return recipe


def _check_objectives(recipe: Recipe) -> None:
    for objective in recipe.objectives:
        objective.check()
    corruption_shares(recipe.mask_replace_prob, recipe.random_replace_prob)
    corruption_shares(recipe.eval_mask_replace_prob, recipe.eval_random_replace_prob, "eval_")


def _warn_of_idle_keys(recipe: Recipe) -> None:
    """They are not refused, so that one key is enough to try another objective."""
    idle = {key for kind in main_classes() for key in kind.keys} - set(recipe.main_objective.keys)
    if given := sorted(key for key in idle if getattr(recipe, key) != getattr(Recipe(), key)):
        log.warning(f"Objective {recipe.objective} does not use {', '.join(given)}.")


def _check_phases(recipe: Recipe) -> None:
    phases = recipe.seq_length_phases
    is_readable = all(
        str(length).isdecimal() and type(share) in (int, float) and share > 0
        for length, share in phases.items()
    )
    if not is_readable or sum(phases.values()) >= 1:
        raise RecipeError(
            "seq_length_phases maps sequence lengths to shares of the budget that leave some for "
            "max_seq_length, such as '{128: 0.9}'. Correct it."
        )
    if (longest := max(map(int, phases), default=0)) >= recipe.max_seq_length:
        raise RecipeError(
            f"seq_length_phases has the length {longest}, but lengths only grow up to "
            f"max_seq_length {recipe.max_seq_length}. Raise that, or remove the phase."
        )


def check_text(recipe: Recipe) -> None:
    """Covers the keys that each of several corpora may set."""
    _check_sources(recipe)
    _check_streaming(recipe)


def _check_sources(recipe: Recipe) -> None:
    rivals = [("train_files", "dataset_name", "corpora"), ("eval_files", "corpora"), BUDGET_KEYS]
    rivals += [("tokenizer_name", "tokenizer_type"), ("tokenizer_name", "vocab_size")]
    rivals += [("eval_files", "eval_split"), ("model_name_or_path", "config_name")]
    for keys in rivals:
        given = [key for key in keys if getattr(recipe, key) not in (None, {})]
        if len(given) > 1:
            raise RecipeError(f"{' and '.join(given)} cannot be set together. Keep one of them.")
    for key in DATASET_KEYS:
        if getattr(recipe, key) and not recipe.dataset_name:
            raise RecipeError(f"{key} needs a dataset_name. Add one, or remove the key.")
    check_encoding(recipe.encoding)


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise RecipeError(f"encoding '{encoding}' is unknown. Try cp1252, latin-1 or utf-16.") from None


def _check_streaming(recipe: Recipe) -> None:
    reasons = {
        "num_train_epochs": "a stream's length is not known. Give max_steps, max_tokens or max_seconds",
        "deduplicate": "that needs all the text at once. Remove it",
        "static_mask_copies": "a stream's sequences do not recur. Set it to 0",
        "dataloader_num_workers": "a stream is read in order, by a thread of its own. Remove it",
    }
    values = recipe.to_dict()
    for key, reason in reasons.items():
        if recipe.streaming and values.get(key):
            raise RecipeError(f"streaming cannot go with {key}: {reason}.")


def _check_starting_point(recipe: Recipe) -> None:
    if recipe.generator_name_or_path and not recipe.model_name_or_path:
        raise RecipeError("generator_name_or_path needs its model in model_name_or_path. Add that.")
    for key in ("attention_init", "embedding_init"):
        if recipe.model_name_or_path and getattr(recipe, key) != "stock":
            raise RecipeError(f"{key} would overwrite the weights of model_name_or_path. Remove one of them.")


def _check_schedule(recipe: Recipe) -> None:
    if recipe.decay_steps is None:
        return
    if recipe.lr_scheduler_type != "warmup_stable_decay":
        raise RecipeError("decay_steps needs lr_scheduler_type warmup_stable_decay. Remove one of them.")
    if recipe.decay_steps >= 1 and recipe.max_seconds:
        raise RecipeError("With max_seconds the last step is not known. Give decay_steps as a share below 1.")
