"""Everything that differs between backbones. A new one is a row of `BACKBONES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu

from mlm_recipe.messages import RecipeError, suggestion
from mlm_recipe.models.last_layer import Narrowed, post_norm_layer, pre_norm_layer

DEFAULT_MODEL_TYPE = "modernbert"


@dataclass(frozen=True)
class Backbone:
    """Callables take the stock model. Paths are within its base model."""

    # The MLM head up to, but without, the vocabulary projection.
    transform: Callable[[Any, Tensor], Tensor]
    # The stock pretraining class's pooler and pair head, on first positions. Without them, we add our own.
    pair_head: Callable[[Any, Tensor], Tensor] | None = None
    # The list of layers, and how to run the last at some positions only. ALBERT's is also its first.
    layers: str = "encoder.layer"
    narrowed_layer: Narrowed | None = post_norm_layer
    rotary: bool = False
    gated: bool = False  # the feed-forward half has three matrices, not two
    positions_follow_padding_id: bool = False
    # The linear map from embeddings to the hidden size, if the two sizes can differ.
    embedding_projection: str | None = None
    # Settings that the config takes but does not keep under the same name.
    other_config_fields: tuple[str, ...] = ()

    def first_position(self, pad_token_id: int) -> int:
        return pad_token_id + 1 if self.positions_follow_padding_id else 0


BACKBONES = {
    "bert": Backbone(
        transform=lambda model, hidden: model.cls.predictions.transform(hidden),
        pair_head=lambda model, first: model.cls.seq_relationship(model.bert.pooler(first[:, None])),
    ),
    "roberta": Backbone(
        transform=lambda model, hidden: model.lm_head.layer_norm(gelu(model.lm_head.dense(hidden))),
        positions_follow_padding_id=True,
    ),
    "albert": Backbone(
        transform=lambda model, hidden: model.predictions.LayerNorm(
            model.predictions.activation(model.predictions.dense(hidden))
        ),
        pair_head=lambda model, first: model.sop_classifier(model.albert.pooler(first).tanh()),
        narrowed_layer=None,
        embedding_projection="encoder.embedding_hidden_mapping_in",
    ),
    "electra": Backbone(
        transform=lambda model, hidden: model.generator_predictions(hidden),
        embedding_projection="embeddings_project",
    ),
    "modernbert": Backbone(
        transform=lambda model, hidden: model.head(hidden),
        layers="layers",
        narrowed_layer=pre_norm_layer,
        rotary=True,
        gated=True,
        other_config_fields=("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    ),
}


def backbone_of(model_type: str) -> Backbone:
    if model_type not in BACKBONES:
        raise RecipeError(
            f"model_type '{model_type}' is not supported.{suggestion(model_type, BACKBONES)} "
            f"Choose from: {', '.join(BACKBONES)}."
        )
    return BACKBONES[model_type]
