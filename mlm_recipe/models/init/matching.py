"""Starts half of the first layer's heads looking for other tokens like their own, and fetching those.

Comparing two texts begins with finding the words that they share, and heads that start on their neighbours
take very long to learn it. This goes over the weights that `neighbours.py` has set.
"""

import torch
from torch import Tensor, nn

from mlm_recipe.models.backbones import is_causal
from mlm_recipe.models.init.neighbours import position_planes
from mlm_recipe.models.pretraining import PretrainingModel

FEWEST_IDS = 48  # with fewer, as in DNA and proteins, all texts share all their tokens
LIKENESS = 1.5  # the scale of queries and keys, for heads of 32
AVERSION = 3.0  # their length in each of the planes that keep a token from finding itself
FAST_SHARE = 1 / 3  # of the rotary planes, which turn too quickly to compare distant tokens


@torch.no_grad()
def match_tokens(model: PretrainingModel) -> None:
    """A decoder is left as it is, and so is a generator, which is thrown away."""
    config, base = model.config, model.stock.base_model
    heads = config.num_attention_heads
    if is_causal(config) or config.vocab_size < FEWEST_IDS or not getattr(config, "attention_bias", True):
        return
    size, reserved = config.hidden_size // heads, 0 if model.backbone.rotary else 2 * position_planes(model)
    value, output = model.backbone.value_and_output(base)
    for head in range(heads - heads // 2, heads):
        own = slice(head * size, (head + 1) * size)
        (_through_slow_planes if model.backbone.rotary else _through_word_dimensions)(model, own)
        value[own] = _reading(size, config.hidden_size, reserved)
        output[:, own] = value[own].T


def _reading(outputs: int, width: int, reserved: int = 0) -> Tensor:
    """Orthogonal directions among the dimensions that carry the word."""
    return nn.functional.pad(nn.init.orthogonal_(torch.empty(outputs, width - reserved)), (reserved, 0))


def _through_slow_planes(model: PretrainingModel, own: slice) -> None:
    """Queries equal keys in the slow planes. In the fast, opposite constants cancel a token's own match."""
    width, planes = model.config.hidden_size, (own.stop - own.start) // 2
    projection, fast = model.stock.base_model.layers[0].attn.Wqkv, int(FAST_SHARE * planes)
    weight = projection.weight.view(3, width, width)[:2, own].unflatten(1, (2, planes)).zero_()
    bias = projection.bias.view(3, width)[:2, own].unflatten(1, (2, planes)).zero_()
    scale = (16 / planes) ** 0.25
    weight[:, :, fast:] = scale * LIKENESS * _reading(2 * (planes - fast), width).view(2, -1, width)
    bias[0, 0, :fast], bias[1, 0, :fast] = -scale * AVERSION, scale * AVERSION


def _through_word_dimensions(model: PretrainingModel, own: slice) -> None:
    """Likewise, with the fastest sinusoids of the position table."""
    query, key = (weight[own] for weight in model.backbone.query_and_key(model.stock.base_model)[0])
    (size, width), planes = key.shape, position_planes(model)
    fast = min(planes, int(FAST_SHARE * size / 2))
    place = key[[*range(fast), *range(planes, planes + fast)]]
    word = (32 / size) ** 0.25 * LIKENESS * _reading(size - 2 * fast, width, 2 * planes)
    query.copy_(torch.cat([-place, word]))
    key.copy_(torch.cat([place, word]))
