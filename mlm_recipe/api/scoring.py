"""`mlm_recipe.evaluate`."""

from collections.abc import Iterator
from typing import Any

from mlm_recipe.api.calling import borrowed_process, model_name
from mlm_recipe.api.texts import given_texts, saved_texts
from mlm_recipe.config.command_options import (
    SCORING_KEYS,
    TEXT_KEYS,
    EvaluateOptions,
    split_options,
)
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.corpus.readers.locating import find_files


def evaluate(model: Any, *, eval_data: Any = None, **keys: Any) -> dict[str, float]:
    """Scores a masked LM on held-out text. Returns what `mlm-recipe evaluate --json` prints.

    Args:
        model: A folder, a Hub name, or what `train` returned. With no text named, a run is scored on its own.
        eval_data: Documents in place of `eval_files`, in any form that `train` takes.
        **keys: The command's flags.
    """
    stages = evaluation_stages(model, eval_data, keys)
    return {name: value for scores in stages for name, value in scores.items()}


def evaluation_stages(model: Any, eval_data: Any, keys: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Each group of scores, as soon as it is known."""
    name = model_name(model)
    with borrowed_process():
        options, keys = split_options("evaluate", EvaluateOptions, keys, (*TEXT_KEYS, *SCORING_KEYS))
        keys |= saved_texts(given_texts(None, eval_data, keys), load_recipe(**keys))
        pairs = find_files(options.minimal_pairs, "minimal_pairs") if options.minimal_pairs else []

        from mlm_recipe.evaluation.held_out import model_scores
        from mlm_recipe.training.process_settings import borrowed_torch

        with borrowed_torch():
            yield from model_scores(name, keys, options, pairs)
