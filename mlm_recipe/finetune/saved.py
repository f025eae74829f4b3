"""What a task model's folder holds beside the stock files."""

from mlm_recipe.files import read_json, user_path
from mlm_recipe.messages import RecipeError
from mlm_recipe.run_outputs import TASK_FILE

TASK_VERSION = 1
PREDICTIONS_FILE = "predictions.jsonl"


def trained_columns(model: str) -> list[str]:
    """The columns that its texts came from. Another's model does not say."""
    if not (path := user_path(model, TASK_FILE)).is_file():
        return []
    if (stored := read_json(path)).get("format_version", 0) > TASK_VERSION:
        raise RecipeError(f"{model} was written by a newer mlm-recipe. Upgrade to open it.")
    return list(stored.get("text_columns", ()))
