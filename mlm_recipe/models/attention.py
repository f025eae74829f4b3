"""Attention masks that keep the documents of a packed row apart."""

from typing import Any

import torch
from torch import Tensor


def document_masks(document_ids: Tensor, config: Any, dtype: torch.dtype) -> Any:
    """What the stock backbone takes as `attention_mask`, so that tokens see only their own document.

    Padding sees padding, which keeps its softmax finite.
    """
    apart = document_ids[:, None, :, None] != document_ids[:, None, None, :]
    if not hasattr(config, "layer_types"):
        return _additive(apart, dtype)
    place = torch.arange(document_ids.shape[1], device=document_ids.device)
    too_far = (place[:, None] - place).abs() > config.sliding_window
    return {
        kind: _additive(apart | too_far if kind == "sliding_attention" else apart, dtype)
        for kind in set(config.layer_types)
    }


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    # Eager attention adds its mask to the scores, so a boolean one would hide nothing.
    return hidden.to(dtype).mul_(torch.finfo(dtype).min)
