"""What a task model's folder holds beside the stock files."""

from mlm_recipe import migrate
from mlm_recipe.files import read_json, user_path
from mlm_recipe.run_outputs import TASK_FILE

PREDICTIONS_FILE = "predictions.jsonl"


def trained_columns(model: str) -> list[str]:
    """The columns that its texts came from. Another's model does not say."""
    if not (path := user_path(model, TASK_FILE)).is_file():
        return []
    return list(migrate.task_results(read_json(path), path).get("text_columns", ()))
