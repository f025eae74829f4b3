"""Starts attention heads looking at nearby tokens, and some at tokens like their own.

With stock weights attention is uniform, so a masked position sees a bag of words, and the loss sits at the
unigram baseline until the heads find their neighbours. Comparing two texts begins with finding the words that
they share, which heads that start on their neighbours take very long to learn.
"""

import torch
from torch import Tensor, nn

from mlm_recipe.messages import log
from mlm_recipe.models.backbones import is_causal
from mlm_recipe.models.network import Network

SHARPNESS = 3.0  # the length of a query or key in each plane, for heads of 32
PLANES = 8  # of sines and cosines, in a table of absolute positions
FASTEST, SLOWEST = 2.2, 0.05  # radians a token
POSITION_WEIGHT = 0.6  # the length of a position vector beside a word's
LIKENESS = 1.5  # the scale of queries and keys, for heads of 32
AVERSION = 3.0  # their length in each of the planes that keep a token from finding itself
FAST_SHARE = 1 / 3  # of the rotary planes, which turn too quickly to compare distant tokens


@torch.no_grad()
def look_at_neighbours(model: Network) -> None:
    heads = torch.arange(model.config.num_attention_heads)
    offsets = (heads // 2 + 1) * (heads % 2 * 2 - 1)  # -1, +1, -2, +2, ...
    if is_causal(model.config):
        offsets = -1 - heads
    size = model.config.hidden_size / len(heads)
    sharpness = SHARPNESS * (size / 32) ** 0.25  # scores are divided by sqrt(size)
    (_through_rotary_biases if model.backbone.rotary else _through_position_table)(model, offsets, sharpness)


def _through_rotary_biases(model: Network, offsets: Tensor, sharpness: float) -> None:
    """A constant key, and a query that is the same constant turned by the offset, meet at that offset."""
    if not model.config.attention_bias:
        log.warning("attention_init needs attention_bias in model_config, so stock weights are used.")
        return
    base = model.stock.base_model
    for layer, kind in zip(base.layers, model.config.layer_types, strict=True):
        frequencies = getattr(base.rotary_emb, f"{kind}_inv_freq")
        planes = max(1, min(PLANES, len(frequencies) // 2))  # slow planes are left to content
        angles = offsets[:, None] * frequencies[:planes]
        query, key, _ = layer.attn.Wqkv.bias.view(3, len(offsets), 2, -1)[..., :planes]
        key[:, 0] = sharpness
        query[:, 0], query[:, 1] = sharpness * angles.cos(), sharpness * angles.sin()


def _through_position_table(model: Network, offsets: Tensor, sharpness: float) -> None:
    """The first dimensions carry only sinusoids of the position. Keys copy them and queries turn them."""
    base = model.stock.base_model
    words = base.get_input_embeddings().weight
    table = base.get_submodule(model.backbone.position_table).weight
    width, head_size = words.shape[1], model.config.hidden_size // len(offsets)
    if not (planes := position_planes(model)):
        return
    reserved, frequencies = 2 * planes, FASTEST * (SLOWEST / FASTEST) ** torch.linspace(0, 1, planes)
    angles = torch.arange(len(table))[:, None] * frequencies
    radius = POSITION_WEIGHT * (width / planes) ** 0.5
    table.zero_()[:, :reserved] = torch.cat([angles.cos(), angles.sin()], 1) * radius * words.std()
    words[:, :reserved] = 0
    if hasattr(model.config, "type_vocab_size"):
        base.embeddings.token_type_embeddings.weight[:, :reserved] = 0
    if projection := dict(base.named_modules()).get(model.backbone.embedding_projection):
        nn.init.normal_(projection.weight, std=width**-0.5)
        projection.weight[:, :reserved] = 0
        projection.weight[:reserved] = torch.eye(reserved, width)

    radius /= ((planes * radius**2 + width - reserved) / width) ** 0.5  # what the layer norm leaves of it
    cos, sin = (wave(offsets[:, None] * frequencies).diag_embed() for wave in (torch.cos, torch.sin))
    turn = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
    for query, key in model.backbone.query_and_key(base):
        for weight, block in ((query, turn), (key, torch.eye(reserved))):
            rows = weight.unflatten(0, (len(offsets), head_size))[:, :reserved].zero_()
            rows[..., :reserved] = block * sharpness / radius


def position_planes(model: Network) -> int:
    """How many pairs of dimensions a table of absolute positions keeps to itself."""
    width = model.stock.get_input_embeddings().embedding_dim
    return int(min(PLANES, width // 8, model.config.hidden_size // model.config.num_attention_heads // 2))


@torch.no_grad()
def match_tokens(model: Network) -> None:
    """Half of the first layer's heads, after `look_at_neighbours`. A decoder is left as it is."""
    config, base = model.config, model.stock.base_model
    heads = config.num_attention_heads
    if is_causal(config) or not getattr(config, "attention_bias", True):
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


def _through_slow_planes(model: Network, own: slice) -> None:
    """Queries equal keys in the slow planes. In the fast, opposite constants cancel a token's own match."""
    width, planes = model.config.hidden_size, (own.stop - own.start) // 2
    projection, fast = model.stock.base_model.layers[0].attn.Wqkv, int(FAST_SHARE * planes)
    weight = projection.weight.view(3, width, width)[:2, own].unflatten(1, (2, planes)).zero_()
    bias = projection.bias.view(3, width)[:2, own].unflatten(1, (2, planes)).zero_()
    scale = (16 / planes) ** 0.25
    weight[:, :, fast:] = scale * LIKENESS * _reading(2 * (planes - fast), width).view(2, -1, width)
    bias[0, 0, :fast], bias[1, 0, :fast] = -scale * AVERSION, scale * AVERSION


def _through_word_dimensions(model: Network, own: slice) -> None:
    """Likewise, with the fastest sinusoids of the position table."""
    query, key = (weight[own] for weight in model.backbone.query_and_key(model.stock.base_model)[0])
    (size, width), planes = key.shape, position_planes(model)
    fast = min(planes, int(FAST_SHARE * size / 2))
    place = key[[*range(fast), *range(planes, planes + fast)]]
    word = (32 / size) ** 0.25 * LIKENESS * _reading(size - 2 * fast, width, 2 * planes)
    query.copy_(torch.cat([-place, word]))
    key.copy_(torch.cat([place, word]))
