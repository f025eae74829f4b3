"""Counts the floating-point operations of the matrix products in a training step."""

from collections.abc import Sequence
from typing import Any

from mlm_recipe.models.backbones import backbone_of, is_causal, shape_of

PER_MULTIPLY_ADD = 6  # two operations, once forwards and twice backwards


def layer_weights(config: Any) -> tuple[int, int]:
    """Of one layer's attention, and of its feed-forward half."""
    backbone, width = backbone_of(config.model_type), shape_of(config).width
    return 4 * width**2, (3 if backbone.gated else 2) * width * backbone.intermediate_size(config)


def flops_per_token(
    configs: Sequence[Any], length: int, density: float, candidates: float | None = None, pools: bool = False
) -> float:
    """For a model and any generator. The last of them predicts tokens at `density` of the positions.

    Work that is skipped, outside a window or at unscored positions, is not counted. A task that `pools`
    needs the model's last layer at every position.
    """
    *discriminators, config = configs
    backbone, width = backbone_of(config.model_type), shape_of(config).width
    work = sum(_body(each, length, 1.0) + each.hidden_size**2 for each in discriminators)
    embedding = getattr(config, "embedding_size", None) or width
    head = embedding * ((0 if backbone.causal else width) + (candidates or config.vocab_size))
    needed = 1.0 if pools and not discriminators else density
    return PER_MULTIPLY_ADD * (
        work + _body(config, length, needed) + (1 if backbone.is_general else density) * head
    )


def _body(config: Any, length: int, density: float) -> float:
    (attention, feed_forward), (layers, width, _) = layer_weights(config), shape_of(config)
    window = min(length, getattr(config, "local_attention", length) + 1)
    keys = sum(
        length if kind == "full_attention" else window
        for kind in getattr(config, "layer_types", None) or ["full_attention"] * layers
    )
    body: float = layers * (attention + feed_forward) + (1 if is_causal(config) else 2) * keys * width
    if backbone_of(config.model_type).narrowed_layer is not None:
        body -= (1 - density) * feed_forward
    return body
