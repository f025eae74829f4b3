"""The model shapes that a budget chooses from, and the config fields that go with each."""

from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.models.backbones import backbone_of, known_backbone
from mlm_recipe.models.configs import check_sizes, named_config, network_configs
from mlm_recipe.models.pretrained import pretrained_configs, stored_config

# Layers and width.
SHAPES = [
    (1, 96), (2, 96), (2, 128), (3, 128), (3, 160), (3, 192), (4, 192), (4, 256), (6, 256), (6, 384),
    (8, 512), (12, 512), (12, 768), (22, 768), (28, 1024),
]  # fmt: skip
# A student knows more for its size, so it needs the width to hold that.
STUDENT_SHAPES = [
    (1, 96),
    (2, 128),
    (2, 192),
    (3, 192),
    (3, 256),
    (4, 256),
    (6, 256),
    (4, 384),
    (6, 384),
    (6, 512),
]
WIDEST_SMALL = 256  # up to here, narrow heads, windows and feed-forward halves learn fastest


def with_shape(recipe: Recipe, layers: int, width: int) -> Recipe:
    """Fills `model_config` where the recipe is silent. A `config_name` leaves nothing to fill."""
    if recipe.config_name:
        model_type, named = named_config(recipe.config_name, recipe.model_config)
        if recipe.model_type not in (None, model_type):
            raise RecipeError(
                f"config_name is a {model_type}, but model_type is {recipe.model_type}. Remove one of them."
            )
        return recipe.replace(model_type=model_type, config_name=None, model_config=named)

    model_type = recipe.model_type or recipe.main_objective.default_model_type
    backbone = known_backbone(model_type)
    pinned = backbone.in_common_names(recipe.model_config)
    check_sizes(pinned)
    if isinstance(pinned.get("layer_types"), list):
        layers = len(pinned["layer_types"])
    layers = pinned.get("num_hidden_layers", layers)
    step = 2 * pinned.get("num_attention_heads", 1)
    width = pinned.get("hidden_size", -(-width // step) * step)
    is_small = width <= WIDEST_SMALL
    heads = max(1, width // (32 if is_small else 64))
    fields: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": next((n for n in range(heads, 0, -1) if width % (2 * n) == 0), 1),
        "intermediate_size": width
        * (2 if is_small else 3 if backbone.gated else 4)
        // (2 if backbone.gated else 1),
        "initializer_range": 0.05 if is_small else 0.02,
        **backbone.quick_fields,
    }
    if backbone.rotary:
        fields |= _rotary_fields(recipe, is_small)
    if backbone.embedding_projection:
        fields["embedding_size"] = min(width, 128)
    return recipe.replace(model_type=model_type, model_config=fields | pinned)


def _rotary_fields(recipe: Recipe, is_small: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "attention_bias": recipe.attention_init != "stock",
        "local_attention": 32 if is_small else 128,
        "norm_eps": 1e-12,  # as BERT's: nothing beside the embeddings, even once they are made small
    }
    if "rope_parameters" not in recipe.model_config:
        fields |= {"global_rope_theta": 160000.0, "local_rope_theta": 1000.0 if is_small else 10000.0}
    if "layer_types" not in recipe.model_config:
        # transformers 4 can state only a global first layer and every nth after it.
        fields["global_attn_every_n_layers"] = 3
    return fields


def checked_configs(recipe: Recipe, tokenizer: Any) -> list[Any]:
    """A trained model's own, or the smallest shape's, to refuse early what no shape could make work."""
    if recipe.model_name_or_path:
        return pretrained_configs(recipe, recipe.model_name_or_path)
    return network_configs(with_shape(recipe, *SHAPES[0]), tokenizer, recipe.max_seq_length)


def can_pack(recipe: Recipe) -> bool:
    name = recipe.model_name_or_path
    return not (name and backbone_of(stored_config(name, recipe.model_type).model_type).is_general)


def with_supported_packing(recipe: Recipe) -> Recipe:
    if not recipe.packing or can_pack(recipe):
        return recipe
    log.info(
        "This model takes the slower general path: one document a sequence, and logits at every position."
    )
    return recipe.replace(packing=False)
