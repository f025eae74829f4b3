"""`mlm-recipe predict`."""

import json
from collections.abc import Iterator

from mlm_recipe.config.task_options import PredictOptions
from mlm_recipe.corpus.readers.locating import find_files
from mlm_recipe.messages import RecipeError


def predict(model: str, options: PredictOptions, as_json: bool) -> Iterator[str]:
    """It prints JSON lines, asked for or not."""
    if not options.files:
        raise RecipeError("Name the texts to label with --files.")
    files = find_files(options.files, "files")

    from mlm_recipe.finetune.predicting import Predictor
    from mlm_recipe.training.process_settings import borrowed_torch

    with borrowed_torch():
        yield from map(json.dumps, Predictor(model, options).predictions(files))
