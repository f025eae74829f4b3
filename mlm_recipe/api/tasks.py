"""`mlm_recipe.finetune`."""

from typing import Any

from mlm_recipe.api.calls import borrowed_process, model_name
from mlm_recipe.config.command_options import split_options
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.config.task_options import FinetuneOptions
from mlm_recipe.files import check_unused, user_path
from mlm_recipe.finetune.loading import load_task
from mlm_recipe.messages import RecipeError
from mlm_recipe.training.distributed import ProcessGroup


def finetune(model: Any, **keys: Any) -> dict[str, Any]:
    """Fits an encoder to a labelled task. Returns what `mlm-recipe finetune --json` prints.

    Args:
        model: A folder, a Hub name, or what `train` returned.
        **keys: The command's flags, such as `train_files`, `eval_files` and `output_dir`.
    """
    name = model_name(model)
    with borrowed_process():
        options, _ = split_options("finetune", FinetuneOptions, keys)
        if options.output_dir and options.mode == "probe":
            raise RecipeError(
                "A probe is no stock model, so it cannot be saved. Drop --mode or --output_dir."
            )
        folder = user_path(options.output_dir or "")
        with ProcessGroup(Recipe(trainer_options={"use_cpu": options.use_cpu})) as group:
            if options.output_dir:
                group.first(lambda: check_unused(folder))
            task = group.each(lambda: load_task(options))

            from mlm_recipe.finetune.controls import finetune_scores
            from mlm_recipe.finetune.task_folder import describe_task_model, save_task_model
            from mlm_recipe.training.process_settings import borrowed_torch

            def save(*fitted: Any) -> None:
                group.first(lambda: save_task_model(folder, *fitted))

            with borrowed_torch():
                results = finetune_scores(name, task, options, save)
            if options.output_dir:
                group.first(lambda: describe_task_model(folder, name, results, options))
            return results
