"""`mlm_recipe.evaluate` and `mlm_recipe.finetune`."""

from pathlib import Path
from typing import Any

from mlm_recipe.api.calling import borrowed_process
from mlm_recipe.api.texts import given_texts, saved_texts
from mlm_recipe.config.command_options import (
    SCORING_KEYS,
    TEXT_KEYS,
    EvaluateOptions,
    FinetuneOptions,
    split_options,
)
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.corpus.readers.locating import find_files
from mlm_recipe.evaluation.tasks.loading import load_task
from mlm_recipe.messages import RecipeError


def evaluate(model: Any, *, eval_data: Any = None, **keys: Any) -> dict[str, float]:
    """Scores a masked LM on held-out text. Returns what `mlm-recipe evaluate --json` prints.

    Args:
        model: A folder, a Hub name, or what `train` returned. With no text named, a run is scored on its own.
        eval_data: Documents in place of `eval_files`, in any form that `train` takes.
        **keys: The command's flags.
    """
    name = _name(model)
    with borrowed_process():
        options, keys = split_options("evaluate", EvaluateOptions, keys, (*TEXT_KEYS, *SCORING_KEYS))
        keys |= saved_texts(given_texts(None, eval_data, keys), load_recipe(**keys))
        pairs = find_files(options.minimal_pairs, "minimal_pairs") if options.minimal_pairs else []

        from mlm_recipe.evaluation.held_out import model_scores
        from mlm_recipe.training.process_settings import borrowed_torch

        with borrowed_torch():
            return model_scores(name, keys, options, pairs)


def finetune(model: Any, **keys: Any) -> dict[str, Any]:
    """Scores an encoder on a labelled task. Returns what `mlm-recipe finetune --json` prints.

    Args:
        model: A folder, a Hub name, or what `train` returned.
        **keys: The command's flags, such as `train_files`, `eval_files` and `mode`.
    """
    name = _name(model)
    with borrowed_process():
        options, _ = split_options("finetune", FinetuneOptions, keys)
        task = load_task(options)

        from mlm_recipe.evaluation.tasks.finetuning import finetune_scores
        from mlm_recipe.training.process_settings import borrowed_torch

        with borrowed_torch():
            return finetune_scores(name, task, options)


def _name(model: Any) -> str:
    if not isinstance(name := getattr(model, "_folder", model), str | Path):
        raise RecipeError(
            f"model takes a folder, a Hub name or what train returned, not a {type(model).__name__}. Save it "
            "and its tokenizer with save_pretrained, and pass that folder."
        )
    return str(name)
