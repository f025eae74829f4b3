"""Reads a recipe file, lays overrides over it, and writes one back."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mlm_recipe import migrate
from mlm_recipe.config.branches import check_branch, inherited, parent_records
from mlm_recipe.config.checks import TOKENIZER_TRAINING_KEYS, check_recipe
from mlm_recipe.config.keys import check_key, checked_value
from mlm_recipe.config.objectives import MAIN_OBJECTIVES, main_class
from mlm_recipe.config.own_scheme import TRUST_FLAG, refuse_code_in_file
from mlm_recipe.config.recipe import BUDGET_KEYS, DATASET_KEYS, RECIPE_FILE, RTD_KEYS, SHARE_KEYS, Recipe
from mlm_recipe.config.trainer_keys import PASSED_ON, translated
from mlm_recipe.config.values import coerce, parse_yaml
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, log, suggestion

# An override that changes the key on the left drops the file's keys on the right.
REPLACES: dict[str, tuple[str, ...]] = {
    "train_files": ("dataset_name", *DATASET_KEYS, "corpora"),
    "dataset_name": ("train_files", *DATASET_KEYS, "corpora"),
    "corpora": ("train_files", "eval_files", "dataset_name", *DATASET_KEYS),
    "eval_files": ("eval_split",),
    "eval_split": ("eval_files",),
    "streaming": ("static_mask_copies",),
    "tokenizer_name": TOKENIZER_TRAINING_KEYS,
    **dict.fromkeys(TOKENIZER_TRAINING_KEYS, ("tokenizer_name",)),
    "model_type": ("config_name", "model_config", "model_name_or_path"),
    "config_name": ("model_type", "model_config", "model_name_or_path"),
    "model_name_or_path": (
        *("model_type", "config_name", "model_config", "attention_init", "embedding_init"),
        *("tokenizer_name", *TOKENIZER_TRAINING_KEYS, "generator_name_or_path"),
    ),
    **dict.fromkeys(BUDGET_KEYS, BUDGET_KEYS),
    "global_batch_size": ("initial_batch_size", "batch_growth_steps"),
    "max_seq_length": ("seq_length_phases",),
    "objective": (*RTD_KEYS, "bidirectional_clm", *SHARE_KEYS),
    "pair_task": SHARE_KEYS,
    "optim": ("muon_learning_rate", "embedding_updates", "optim_args"),
    "lr_scheduler_type": ("decay_steps", "lr_scheduler_kwargs"),
}
STILL_USED = {
    ("optim", "muon"): ("muon_learning_rate", "embedding_updates"),
    ("streaming", "False"): ("static_mask_copies",),
}
# Defaults that differ for a trained model, whose weights large or orthogonalised steps would undo.
ADAPTING: dict[str, Any] = {
    "attention_init": "stock",
    "embedding_init": "stock",
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.06,
    "weight_decay": 0.01,
    "eval_on_start": True,
    "start_at_sentences": False,
    "ready_for_finetuning": False,
}
# With a tokenizer that is trained for it, a model has nearly as much to learn as a new one, and keeps these.
RELEARNED = ("optim", "lr_scheduler_type", "weight_decay", "ready_for_finetuning")


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "bundled_recipes"
    folder = in_wheel if in_wheel.is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: str | Path | None = None, run_name: str | None = None, /, **overrides: Any) -> Recipe:
    """Returns a checked recipe from a path or a bundled name. Overrides beat the file, as flags do.

    A file may come from a stranger, so any code that it names needs the override `trust_recipe_code`.
    """
    is_trusted = coerce(TRUST_FLAG, overrides.pop(TRUST_FLAG, False), bool)
    path = None if recipe is None else _find(str(recipe))
    from_file = {} if path is None else _read(path)
    overrides = _typed(overrides, "")
    folder = (from_file | overrides).get("output_dir")
    folder = folder or str(Path("runs", run_name or (path.stem if path else "default")))
    checkpoint = (from_file | overrides).get("resume_from_checkpoint")
    if records := parent_records(checkpoint, user_path(folder)) if checkpoint else None:
        parent = inherited(migrate.recipe_keys(_read(records / RECIPE_FILE)))
        values = migrate.recipe_keys(_merge(parent, _merge(from_file, overrides)))
        check_branch(parent, values)
    else:
        from_file |= migrate.unrecorded_keys(path, user_path(folder)) if path else {}
        values = migrate.recipe_keys(migrate.begun_with(user_path(folder)) | _merge(from_file, overrides))
        values["resume_from_checkpoint"] = None
    if not is_trusted and "masking" not in overrides:
        source = records / RECIPE_FILE if records and "masking" not in from_file else path
        refuse_code_in_file(values.get("masking", Recipe.masking), source)
    values["output_dir"] = folder
    if "objective" not in values and values.get("model_name_or_path"):
        values["objective"] = _objective_for(values["model_name_or_path"], user_path(folder))
    values = _special_defaults(values) | values
    trainer_options = {key: values.pop(key) for key in list(values) if key in PASSED_ON}
    result = Recipe(
        **values,
        trainer_options=trainer_options,
        has_open_length="max_seq_length" not in values,
        parent_records=records,
    )
    check_recipe(result)
    return result


def recorded_recipe(run: Path) -> Recipe:
    """Returns a run's own recipe, only to look its keys up. Nothing may run the code that it names."""
    return load_recipe(run / RECIPE_FILE, trust_recipe_code=True)


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.to_dict(), sort_keys=False, allow_unicode=True)


def _find(name: str) -> Path:
    path, bundled = user_path(name), bundled_recipes()
    if path.exists() and not path.is_dir():
        return path
    if name in bundled:
        return bundled[name]
    raise RecipeError(
        f"'{name}' is neither a recipe file nor a bundled recipe ({', '.join(bundled)})."
        f"{suggestion(path.stem, bundled)}"
    )


def _read(path: Path) -> dict[str, Any]:
    values = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise RecipeError(
            f"{path} is not a recipe, which has one 'key: value' a line. "
            "To train on a text file, pass it as --train_files."
        )
    return _typed(values, f" in {path}")


def _typed(values: dict[str, Any], where: str) -> dict[str, Any]:
    values = translated(values)
    for key in values:
        check_key(str(key), where)
    return {key: checked_value(key, value) for key, value in values.items()}


def _objective_for(origin: str, folder: Path) -> str:
    """Work that the folder holds goes on as it began. The model is then not asked, which takes seconds."""
    names = [name for name in MAIN_OBJECTIVES if main_class(name).suits]
    with suppress(OSError, RecipeError):  # whoever takes the folder up says what is wrong with it
        has_work = any(folder.glob("checkpoint-*")) or (folder / "config.json").exists()
        if has_work and (record := migrate.run_record(folder)):
            return begun if (begun := record["chosen"].get("objective")) in names else Recipe.objective
    return next((name for name in names if main_class(name).suits(origin)), Recipe.objective)


def _special_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Those that depend on other keys."""
    main = main_class(values.get("objective", Recipe.objective))
    gets_auxiliaries = main.gets_auxiliaries and "pair_task" not in values
    defaults: dict[str, Any] = {} if gets_auxiliaries else dict.fromkeys(SHARE_KEYS, 0.0)
    defaults |= main.defaults
    if not values.get("model_name_or_path"):
        return defaults
    trains_tokenizer = values.get("tokenizer_type") or values.get("vocab_size")
    changes_tokenizer = trains_tokenizer or values.get("tokenizer_name")
    chooses_tokens = changes_tokenizer or values.get("new_words") or values.get("new_words_file")
    return (
        defaults
        | {key: value for key, value in ADAPTING.items() if not (trains_tokenizer and key in RELEARNED)}
        | {"copy_share": None if gets_auxiliaries and not changes_tokenizer else 0.0, "contrast_share": 0.0}
        | {"ending_loss_weight": None if gets_auxiliaries and trains_tokenizer else 0.0}
        | {"mined_words": 0 if chooses_tokens else None}
        | main.defaults
    )


def _merge(from_file: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    defaults, kept = Recipe().to_dict() | _special_defaults(from_file), dict(from_file)
    for key, value in overrides.items():
        if value is None or value == (defaults | from_file).get(key):
            continue
        rivals = set(REPLACES.get(key, ())) - set(STILL_USED.get((key, str(value)), ()))
        if not from_file.keys() & {"model_type", "config_name"}:
            rivals.discard("model_config")  # it was written for whichever backbone is chosen
        for rival in sorted(rivals & kept.keys()):
            is_replaced = rival in overrides and rival != "model_config"
            if kept.pop(rival) != defaults.get(rival) and not is_replaced:
                log.info(f"The recipe's {rival} is dropped, since {key} is given.")
    merged = kept | overrides
    merged["model_config"] = kept.get("model_config", {}) | overrides.get("model_config", {})
    return merged
