"""Counts the floating-point operations of the matrix products in a training step."""

from collections.abc import Sequence
from typing import Any

from mlm_recipe.models.backbones import backbone_of, is_causal

PER_MULTIPLY_ADD = 6  # two operations, once forwards and twice backwards


def layer_weights(config: Any) -> tuple[int, int]:
    """Of one layer's attention, and of its feed-forward half."""
    backbone = backbone_of(config.model_type)
    matrices = 3 if backbone.gated else 2
    return 4 * config.hidden_size**2, matrices * config.hidden_size * backbone.intermediate_size(config)


def flops_per_token(
    configs: Sequence[Any], length: int, density: float, candidates: float | None = None
) -> float:
    """For a model and any generator. The last of them predicts tokens at `density` of the positions.

    Work that is skipped, outside a window or at unscored positions, is not counted.
    """
    *discriminators, config = configs
    work = sum(_body(each, length, 1.0) + each.hidden_size**2 for each in discriminators)
    embedding = getattr(config, "embedding_size", config.hidden_size)
    transform = 0 if backbone_of(config.model_type).causal else config.hidden_size
    head = embedding * (transform + (candidates or config.vocab_size))
    return PER_MULTIPLY_ADD * (work + _body(config, length, density) + density * head)


def _body(config: Any, length: int, density: float) -> float:
    attention, feed_forward = layer_weights(config)
    kinds = getattr(config, "layer_types", ["full_attention"] * config.num_hidden_layers)
    keys = sum(
        length if kind == "full_attention" else min(length, config.local_attention + 1) for kind in kinds
    )
    body = (
        len(kinds) * (attention + feed_forward) + (1 if is_causal(config) else 2) * keys * config.hidden_size
    )
    if backbone_of(config.model_type).narrowed_layer is not None:
        body -= (1 - density) * feed_forward
    return body
