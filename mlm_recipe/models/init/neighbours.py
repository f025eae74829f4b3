"""Starts each attention head looking at a nearby token.

With stock weights attention is uniform, so a masked position sees a bag of words, and the loss
sits at the unigram baseline until the heads find their neighbours. Only initial values change
here; the model stays stock.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mlm_recipe.messages import log
from mlm_recipe.models.backbones import is_causal
from mlm_recipe.models.pretraining import PretrainingModel

SHARPNESS = 3.0  # the length of a query or key in each plane, for heads of 32
PLANES = 8  # of sines and cosines, in a table of absolute positions
FASTEST, SLOWEST = 2.2, 0.05  # radians a token
POSITION_WEIGHT = 0.6  # the length of a position vector beside a word's


@torch.no_grad()
def look_at_neighbours(model: PretrainingModel) -> None:
    for network in model.networks:
        _aim_heads(network)


def _aim_heads(model: PretrainingModel) -> None:
    heads = torch.arange(model.config.num_attention_heads)
    offsets = (heads // 2 + 1) * (heads % 2 * 2 - 1)  # -1, +1, -2, +2, ...
    if is_causal(model.config):
        offsets = -1 - heads
    sharpness = (
        SHARPNESS * (model.config.hidden_size / len(heads) / 32) ** 0.25
    )  # scores are divided by sqrt(size)
    (_through_rotary_biases if model.backbone.rotary else _through_position_table)(model, offsets, sharpness)


def _through_rotary_biases(model: PretrainingModel, offsets: Tensor, sharpness: float) -> None:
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


def _through_position_table(model: PretrainingModel, offsets: Tensor, sharpness: float) -> None:
    """The first dimensions carry only sinusoids of the position. Keys copy them and queries turn them."""
    base = model.stock.base_model
    words, table = (
        base.get_input_embeddings().weight,
        base.get_submodule(model.backbone.position_table).weight,
    )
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
    if projection := _embedding_projection(model):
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


def position_planes(model: PretrainingModel) -> int:
    """How many pairs of dimensions a table of absolute positions keeps to itself."""
    width = model.stock.get_input_embeddings().embedding_dim
    return int(min(PLANES, width // 8, model.config.hidden_size // model.config.num_attention_heads // 2))


def _embedding_projection(model: PretrainingModel) -> Any:
    return dict(model.stock.base_model.named_modules()).get(model.backbone.embedding_projection)
