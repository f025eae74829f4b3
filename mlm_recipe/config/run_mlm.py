"""The flags of the stock `run_mlm.py` that have another name here. docs/from-run-mlm.md lists them."""

from typing import Any

from mlm_recipe.config.values import coerce
from mlm_recipe.messages import RecipeError

RENAMED = {"train_file": "train_files", "validation_file": "eval_files", "text_column_name": "text_column"}
ALWAYS_ON = ("do_train", "do_eval", "use_fast_tokenizer")
TRANSLATED: dict[str, Any] = dict.fromkeys((*RENAMED, "config_overrides"), str)
TRANSLATED |= dict.fromkeys((*ALWAYS_ON, "line_by_line"), bool)


def translated(values: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in values.items() if key not in TRANSLATED}
    for key in values.keys() & TRANSLATED.keys():
        for name, value in _meaning(key, coerce(key, values[key], TRANSLATED[key])).items():
            if name in result:
                raise RecipeError(f"{key} sets {name}, which is set too. Keep only {name}.")
            result[name] = value
    return result


def _meaning(key: str, value: Any) -> dict[str, Any]:
    if key in RENAMED:
        return {RENAMED[key]: value}
    if key == "line_by_line":
        return {"document_separator": "line"} if value else {}
    if key == "config_overrides":
        if not all("=" in pair for pair in value.split(",")):
            raise RecipeError("config_overrides must look like 'hidden_size=256,num_hidden_layers=4'.")
        return {"model_config": dict(pair.split("=", 1) for pair in value.replace(" ", "").split(","))}
    if not value:
        raise RecipeError(f"{key} cannot be turned off. To score a model alone, use 'mlm-recipe evaluate'.")
    return {}
