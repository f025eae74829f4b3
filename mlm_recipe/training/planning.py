"""Chooses what a recipe leaves open: the model's shape, the batch and the rates."""

import math
from dataclasses import dataclass
from typing import Any

from mlm_recipe.collation.rows import Layout
from mlm_recipe.config.recipe import BUDGET_KEYS, Recipe
from mlm_recipe.models.backbones import DEFAULT_MODEL_TYPE, backbone_of
from mlm_recipe.models.configuring import build_config, check_sizes, named_config
from mlm_recipe.training.arguments import stated_batch_size

DEFAULT_SECONDS = 600.0


@dataclass(frozen=True)
class Workload:
    tokenizer: Any
    layout: Layout
    held_out_rows: int
    device: Any
    precision: str


def check_model(recipe: Recipe, tokenizer: Any) -> None:
    recipe = _with_shape(recipe, 2, 128)
    build_config(str(recipe.model_type), recipe.model_config, tokenizer, recipe.max_seq_length)


def plan(recipe: Recipe, workload: Workload) -> Recipe:
    if all(getattr(recipe, key) is None for key in BUDGET_KEYS):
        recipe = recipe.replace(max_seconds=DEFAULT_SECONDS)
    recipe = _with_shape(recipe, 2, 128)
    return recipe.replace(
        global_batch_size=stated_batch_size(recipe) or math.ceil(2048 / recipe.max_seq_length),
        learning_rate=(0.004 if recipe.optim == "muon" else 1e-3)
        if recipe.learning_rate is None
        else recipe.learning_rate,
        muon_learning_rate=0.01 if recipe.optim == "muon" and recipe.muon_learning_rate is None else recipe.muon_learning_rate,
    )


def _with_shape(recipe: Recipe, layers: int, width: int) -> Recipe:
    model_type, fields = recipe.model_type or DEFAULT_MODEL_TYPE, recipe.model_config
    if recipe.config_name:
        model_type, fields = named_config(recipe.config_name, fields)
    check_sizes(fields)
    width = fields.get("hidden_size", width)
    shape: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": max(1, width // 32),
        "intermediate_size": width,
    }
    if backbone_of(model_type).rotary:
        shape |= {"attention_bias": True, "local_attention": 16}
    else:
        shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return recipe.replace(model_type=model_type, config_name=None, model_config=shape | fields)
