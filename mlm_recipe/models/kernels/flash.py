"""Variable-length flash attention: the batch as one row of documents, with no mask and no padding to skip."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

LARGEST_HEAD = 256
# From torch 2.14, an H100 gets cuDNN's kernel unless there is a window. The flash kernel takes this for none.
ENDLESS_WINDOW = (2**30, 2**30)
DROPOUT_FIELDS = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop")


def has_attention_dropout(config: Any) -> bool:
    return any(getattr(config, key, 0) for key in DROPOUT_FIELDS)


def suits_flash(config: Any) -> bool:
    size = config.hidden_size // config.num_attention_heads
    return size % 8 == 0 and size <= LARGEST_HEAD and not has_attention_dropout(config)


def document_edges(document_ids: Tensor) -> Tensor | None:
    """Each document's flat start, then the batch's end. None if a document is in several pieces.

    Stock models pass any mask of four dimensions on untouched, so that is its shape. Finding it makes the
    host wait, unless the ids are the host's.
    """
    sequences, length = document_ids.shape
    is_start = torch.ones_like(document_ids, dtype=torch.bool)
    is_start[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    starts = is_start.flatten().nonzero()[:, 0]
    ids = document_ids.flatten()[starts].long()
    names = (ids * sequences + starts // length)[ids != 0]
    if len(names.unique()) < len(names):
        return None
    return torch.cat([starts, starts.new_full((1,), sequences * length)]).int()[None, None, None]


def are_edges(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, edges: Tensor, scaling: float, window: tuple[int, int]
) -> Tensor:
    """`window` is how far a query sees to its left and right, where -1 is no limit."""
    sequences, heads, length, size = query.shape
    # Autocast does not know this kernel, and a rotation may have left queries and keys in fp32.
    query, key, value = (part.transpose(1, 2).flatten(0, 1).to(value.dtype) for part in (query, key, value))
    edges, window = edges.flatten(), ENDLESS_WINDOW if window == (-1, -1) else window
    mixed: Any = varlen_attn(
        query, key, value, edges, edges, length, length, scale=scaling, window_size=window
    )
    return mixed.view(sequences, length, heads, size)


def window_of(module: Any) -> tuple[int, int]:
    """Of a stock attention module."""
    if getattr(module, "sliding_window", None):
        return module.config.sliding_window, module.config.sliding_window
    return -1, 0 if getattr(module, "is_causal", False) else -1
