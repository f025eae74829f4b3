"""Starts from a trained model, and keeps every part of it, trained or not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, PreTrainedConfig
from transformers.utils import cached_file, logging

from mlm_recipe.config.objectives import objective_classes
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, suggestion, summary
from mlm_recipe.models.backbones import BACKBONES, backbone_of
from mlm_recipe.models.configs import SIZE_FIELDS, language_class
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.models.pooling import has_pooling, stored_pooling_files
from mlm_recipe.models.resize import extends, longer_config, reshaped, with_vocabulary
from mlm_recipe.run_outputs import TASK_FILE, WEIGHT_FILES, task_record

PAIR_HEADS = ("seq_relationship", "sop_classifier")
JAVASCRIPT_SETTINGS = "transformers.js_config"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """The library's own report on the weights is replaced by ours."""
    if name.startswith((".", "/", "~")) and not user_path(name).is_dir():
        raise RecipeError(f"The model folder '{name}' does not exist. Check the path.")
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"Cannot load the model '{name}': {summary(error)}. Check its name.") from None
    finally:
        logging.set_verbosity(level)


def stored_config(name: str, model_type: str | None = None) -> Any:
    """`model_type` serves where an old config.json has none."""
    with loading(name):
        fields, _ = PreTrainedConfig.get_config_dict(place := str(user_path(name)))
        is_untyped = bool(fields) and "model_type" not in fields
        if is_untyped and not model_type:
            raise RecipeError(
                f"The config.json of '{name}' has no model_type. Add one there or, for train, give both "
                f"--model_name_or_path {name} and a type, as in --model_type bert."
            )
        if is_untyped:
            config = AutoConfig.for_model(model_type, **fields)
        else:
            config = AutoConfig.from_pretrained(place, trust_remote_code=False)
    if config.model_type not in BACKBONES and type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        raise RecipeError(
            f"'{name}' is a {config.model_type}, which is no masked language model. Choose an encoder."
        )
    return config


def published_task_record(model: str) -> dict[str, Any]:
    """What `finetune` recorded, in a folder or on the Hub."""
    try:
        return task_record(Path(cached_file(str(user_path(model)), TASK_FILE) or "").parent)
    except OSError:  # it has none, or loading the model will say what is wrong
        return {}


def has_weights(name: str) -> bool:
    """Whether a folder or a Hub repository holds weights for PyTorch."""
    for file in WEIGHT_FILES:
        with suppress(OSError):
            if cached_file(str(user_path(name)), file):
                return True
    return False


def load_stock(kind: Any, name: str, config: Any, **settings: Any) -> tuple[Any, set[str]]:
    """The model in full precision, and the weights that its files lack."""
    if hasattr(config, "onnx_graph") and not has_weights(name):
        raise RecipeError(f"'{name}' is an ONNX export, which only predict and push take. Name its original.")
    with loading(name):
        model, report = kind.from_pretrained(
            str(user_path(name)), config=config, dtype=torch.float32, output_loading_info=True, **settings
        )
    # An export may lie beside the weights. What is saved from them has no graph.
    for key in ("onnx_graph", JAVASCRIPT_SETTINGS):
        vars(model.config).pop(key, None)
    for weight_name, parameter in model.named_parameters():
        parameter.data = parameter.data.clone()  # mapped from a file, its alignment could change the rounding
        # Any score of such a model would be noise. A sum is not finite if any of its terms is not.
        if weight_name not in report["missing_keys"] and not parameter.data.sum().isfinite():
            raise RecipeError(
                f"The weights of '{name}' are not finite, as in {weight_name}. Its training diverged or its "
                "file is damaged, so use an earlier checkpoint or another model."
            )
    return model, set(report["missing_keys"])


def pretrained_configs(recipe: Recipe, name: str) -> list[Any]:
    """The model's config, then those of any further networks: as stored, and checked against the recipe."""
    config = stored_config(name, recipe.model_type)
    backbone = backbone_of(config.model_type)
    if recipe.model_type not in (None, config.model_type):
        raise RecipeError(
            f"'{name}' is a {config.model_type}, but model_type is {recipe.model_type}. Remove that."
        )
    for key, value in backbone.in_common_names(recipe.model_config).items():
        own = backbone.renamed.get(key, key)
        if own not in config.to_dict():
            raise RecipeError(
                f"model_config cannot set '{key}' for {config.model_type}.{suggestion(key, config.to_dict())}"
            )
        if key in SIZE_FIELDS and value != getattr(config, own):
            raise RecipeError(f"'{name}' has {key} {getattr(config, own)}, so model_config cannot change it.")
        with loading(name):
            setattr(config, own, value)
    main, *auxiliaries = objectives = recipe.objectives
    is_plain = (
        main.runs_any_model or (main.fills_masks and not main.reads_all_positions)
    ) and not auxiliaries
    if backbone.is_general and (not is_plain or recipe.softmax_candidates):
        raise RecipeError(
            f"A {config.model_type} trains only with objective mlm, no pair task and no softmax_candidates. "
            f"For the others, start from one of: {', '.join(BACKBONES)}."
        )
    for objective in objectives:
        objective.check_config(config, recipe.max_seq_length)
    return [config, *main.other_configs(config, name)]


def lacks_head(missing: set[str]) -> bool:
    """Of the weights that a model's files lack: whether its main loss starts from random ones."""
    return any(not any(part in key for part in ("pooler", *PAIR_HEADS)) for key in missing)


def had_no_head(recipe: Recipe) -> bool:
    """Asked of the starting model, since a checkpoint no longer shows it."""
    name = str(recipe.model_name_or_path)
    return lacks_head(recipe.main_objective.trained_stocks(name, pretrained_configs(recipe, name))[1])


def pretrained_model(recipe: Recipe, name: str, tokenizer: Any, own_tokenizer: Any) -> PretrainingModel:
    """`own_tokenizer` is the one that the weights were trained with; `tokenizer` may be any."""
    networks, missing = recipe.main_objective.trained_stocks(name, pretrained_configs(recipe, name))
    untrained_heads = missing_heads(name, networks[0], missing)
    for number, network in enumerate(networks):
        if (longer := longer_config(network.config, recipe.max_seq_length)) is not network.config:
            network = reshaped(network, longer)
        networks[number], new_ids = with_vocabulary(network, tokenizer, own_tokenizer)
    model = PretrainingModel(recipe, tokenizer, *networks)
    model.new_ids, model.is_retokenized = new_ids, not extends(tokenizer, own_tokenizer)
    model.has_random_head = lacks_head(missing)
    model.pooling_files = stored_pooling_files(name, recipe.prompts if has_pooling(name) else None)
    model.untrained_heads = untrained_heads + _load_side_heads(model, name)
    return model


def language_stock(name: str, config: Any, has_pair_task: bool) -> tuple[Any, set[str]]:
    """With any pooler and pair head that the files hold, frozen unless a pair task trains them."""
    has_stock_head = backbone_of(config.model_type).pair_head is not None
    stock, missing = load_stock(language_class(config, has_pair_task=True), name, config)
    if has_stock_head and has_pair_task:
        return stock, missing
    if any(head in key for key in missing for head in PAIR_HEADS):
        stock, missing = load_stock(language_class(config), name, config)
    if getattr(stock.base_model, "pooler", False) is None:  # the class has a place for one, but leaves it out
        bare, lacking = load_stock(AutoModel, name, config)
        for part, module in bare.named_children():
            if part.startswith("pooler") and not any("pooler" in key for key in lacking):
                setattr(stock.base_model, part, module)
    for key, parameter in stock.named_parameters():
        if any(part in key for part in ("pooler", *PAIR_HEADS)):
            parameter.requires_grad_(False)
    return stock, missing


def missing_heads(name: str, stock: Any, missing: set[str]) -> list[str]:
    """Refuses a model that lacks any other weight."""
    prefix = "" if stock.base_model is stock else f"{stock.base_model_prefix}."
    if lost := sorted(key for key in missing if key.startswith(prefix) and "pooler" not in key):
        raise RecipeError(
            f"'{name}' lacks {len(lost)} of its weights, such as {lost[0]}. Use a whole checkpoint."
        )
    return sorted({key.removeprefix(prefix).split(".")[0] for key in missing})


def _load_side_heads(model: PretrainingModel, name: str) -> list[str]:
    """Returns those that the model has and the files do not."""
    lacking = []
    for objective in (kind(model.recipe) for kind in objective_classes() if kind.keeps_head):
        head = getattr(model, objective.head_name, None)
        try:
            weights = load_file(cached_file(str(user_path(name)), f"{objective.head_name}.safetensors") or "")
        except OSError:  # most models have none
            lacking += [objective.head_name] * (head is not None)
            continue
        if objective.name not in model.loss_weights and (head := objective.new_head(model)) is not None:
            model.add_module(objective.head_name, head.requires_grad_(False))  # only carried along
        if head is not None:
            head.load_state_dict(weights)
    return sorted(lacking)
