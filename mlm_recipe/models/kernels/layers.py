"""Chooses how each stock layer runs: as it is, compiled, or only at the positions that are scored.

Nothing attends to the last layer's output, so its other positions cannot affect the loss. The narrowed
layers here call the stock layer's own modules, in its own order.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Narrowed = Callable[..., Tensor]


def pick(hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, positions)[None]


def post_norm_layer(
    layer: Any, scored: Tensor, hidden: Tensor, attention_mask: Any = None, *_: Any, **__: Any
) -> Tensor:
    mixed = layer.attention.self(hidden, attention_mask=attention_mask)[0]
    return layer.feed_forward_chunk(layer.attention.output(pick(mixed, scored), pick(hidden, scored)))


def distilbert_layer(
    layer: Any, scored: Tensor, hidden: Tensor, attention_mask: Any = None, **_: Any
) -> Tensor:
    attended = hidden + layer.attention(hidden, attention_mask=attention_mask)[0]
    hidden = layer.sa_layer_norm(pick(attended, scored))
    return layer.output_layer_norm(hidden + layer.ffn(hidden))


def pre_norm_layer(layer: Any, scored: Tensor, hidden: Tensor, **attention_inputs: Any) -> Tensor:
    hidden = pick(hidden, scored) + pick(layer.attn(layer.attn_norm(hidden), **attention_inputs)[0], scored)
    return hidden + layer.mlp(layer.mlp_norm(hidden))


def compiled(function: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """Nothing happens before the first call, so that a compiler's refusal falls into the safety net."""
    made = cache(lambda: torch.compile(function, **settings))
    return lambda *args, **kwargs: made()(*args, **kwargs)


def mark_varying(value: Any) -> None:
    """So that one graph serves every length, and every number of sequences, documents and targets."""
    if isinstance(value, tuple):
        for part in value:
            mark_varying(part)
    elif isinstance(value, Tensor):
        for dimension in range(value.ndim - (value.ndim < 4)):  # but for a mask's, the last is a width
            torch._dynamo.maybe_mark_dynamic(value, dimension)


class LayerForward:
    """Stands in for a layer's `forward`. Given `scored` flat positions, the last returns (1, scored, width).

    Layers are compiled one by one, since equal layers then share a graph and a deep model compiles as fast
    as a shallow one.
    """

    def __init__(self, layer: Any, narrowed: Narrowed | None, compiled: Callable[..., Any] | None) -> None:
        self.layer, self.narrowed, self.compiled = layer, narrowed, compiled

    def __call__(self, *args: Any, scored: Tensor | None = None, **kwargs: Any) -> Any:
        if scored is not None and self.narrowed is not None:
            return self.narrowed(self.layer, scored, *args, **kwargs)
        if self.compiled is None or not torch.is_grad_enabled():  # scoring is too brief to repay more graphs
            return type(self.layer).forward(self.layer, *args, **kwargs)
        mark_varying((*args, *kwargs.values()))
        return self.compiled(self.layer, *args, **kwargs)


def set_layer_forwards(layers: Any, narrowed: Narrowed | None, compiling: dict[str, Any] | None) -> None:
    """`compiling` holds the arguments of `torch.compile`, if it is wanted."""
    shared = None if compiling is None else compiled(type(layers[0]).forward, compiling)
    for layer in layers:
        layer.forward = LayerForward(layer, narrowed if layer is layers[-1] else None, shared)
