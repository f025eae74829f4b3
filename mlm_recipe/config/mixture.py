"""The corpora of a recipe, each with the keys that it is read with."""

import re
from typing import Any, NamedTuple

from mlm_recipe.config.recipe import OPTIONS, READING_KEYS, Recipe
from mlm_recipe.config.values import coerce
from mlm_recipe.messages import RecipeError, suggestion

SOURCE_KEYS = ("train_files", "eval_files", "dataset_name", "dataset_config_name")
ENTRY_KEYS = (*SOURCE_KEYS, *READING_KEYS, "validation_split_percentage", "deduplicate", "language")
GENERAL = "general"
TAKEN_NAMES = ("mlm", "clm", "rtd", "pair", GENERAL)  # a corpus's name goes into its metrics' names


class Entry(NamedTuple):
    name: str
    weight: float | None  # None follows the size; 0 is only scored
    recipe: Recipe


def corpus_recipes(recipe: Recipe, needs_training_text: bool = True) -> list[Entry]:
    entries = [_entry(name, keys, recipe) for name, keys in recipe.corpora.items()]
    if not entries:
        if needs_training_text and not (recipe.train_files or recipe.dataset_name):
            raise RecipeError("The recipe names no text. Add --train_files PATH or --dataset_name NAME.")
        entries = [Entry("", 1.0, recipe)]
    weights = [entry.weight for entry in entries if entry.weight != 0]
    if not weights or (None in weights and (any(weights) or recipe.streaming)):
        raise RecipeError(
            "Give each of the corpora a weight, at least one above 0. Without streaming you may instead give "
            "none, to mix them by size."
        )
    if recipe.general_files:
        only_scored: dict[str, Any] = dict.fromkeys((*SOURCE_KEYS, "text_column", "language"))
        only_scored |= {
            "eval_files": recipe.general_files,
            "file_format": "auto",
            "document_separator": "auto",
        }
        entries.append(Entry(GENERAL, 0.0, recipe.replace(**only_scored)))
    return entries


def _entry(name: str, keys: Any, recipe: Recipe) -> Entry:
    if not re.fullmatch(r"[^\W_][\w-]*", name) or name in TAKEN_NAMES:
        raise RecipeError(
            f"'{name}' cannot name one of the corpora. Use letters and digits, and none of: "
            f"{', '.join(TAKEN_NAMES)}."
        )
    if not isinstance(keys, dict):
        raise RecipeError(f"corpora.{name} must be a mapping, such as '{{train_files: texts/, weight: 2}}'.")
    for key in keys.keys() - {*ENTRY_KEYS, "weight"}:
        raise RecipeError(
            f"corpora.{name} cannot set '{key}'.{suggestion(key, [*ENTRY_KEYS, 'weight'])} It takes weight, "
            f"{', '.join(ENTRY_KEYS)}."
        )
    weight = coerce(f"corpora.{name}.weight", keys.get("weight"), float | None)
    values = {
        key: coerce(f"corpora.{name}.{key}", keys[key], OPTIONS[key].type) for key in keys.keys() - {"weight"}
    }
    own = recipe.replace(corpora={}, **values)
    if (weight or 0) < 0:
        raise RecipeError(f"corpora.{name}.weight must be at least 0, not {weight:g}.")
    if not (own.train_files or own.dataset_name):
        if weight or not own.eval_files:
            raise RecipeError(f"corpora.{name} names no training text. Give it train_files or dataset_name.")
        weight = 0.0
    return Entry(name, weight, own)
