"""Counts the floating-point operations of the matrix products in a training step."""

from typing import Any

from mlm_recipe.models.backbones import BACKBONES

PER_MULTIPLY_ADD = 6  # two operations, once forwards and twice backwards


def layer_weights(config: Any) -> tuple[int, int]:
    """Of one layer's attention, and of its feed-forward half."""
    matrices = 3 if BACKBONES[config.model_type].gated else 2
    return 4 * config.hidden_size**2, matrices * config.hidden_size * config.intermediate_size


def flops_per_token(config: Any, length: int, density: float, candidates: float | None = None) -> float:
    """Work that is skipped, outside a window or at unscored positions, is not counted."""
    attention, feed_forward = layer_weights(config)
    kinds = getattr(config, "layer_types", ["full_attention"] * config.num_hidden_layers)
    keys = sum(
        length if kind == "full_attention" else min(length, config.local_attention + 1) for kind in kinds
    )
    body = len(kinds) * (attention + feed_forward) + 2 * keys * config.hidden_size
    if BACKBONES[config.model_type].narrowed_layer is not None:
        body -= (1 - density) * feed_forward
    embedding = getattr(config, "embedding_size", config.hidden_size)
    head = embedding * (config.hidden_size + (candidates or config.vocab_size))
    return PER_MULTIPLY_ADD * (body + density * head)
