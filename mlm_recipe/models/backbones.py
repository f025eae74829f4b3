"""Everything that differs between backbones. A new one is a row of `BACKBONES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu

from mlm_recipe.messages import RecipeError, suggestion

DEFAULT_MODEL_TYPE = "modernbert"


@dataclass(frozen=True)
class Backbone:
    """Callables take the stock model. Paths are within its base model."""

    # The MLM head up to, but without, the vocabulary projection.
    transform: Callable[[Any, Tensor], Tensor]
    # The stock pretraining class's pair head, on the pooled output. Without one, we add our own.
    pair_head: Callable[[Any], Any] | None = None
    rotary: bool = False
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
        pair_head=lambda model: model.cls.seq_relationship,
    ),
    "roberta": Backbone(
        transform=lambda model, hidden: model.lm_head.layer_norm(gelu(model.lm_head.dense(hidden))),
        positions_follow_padding_id=True,
    ),
    "albert": Backbone(
        transform=lambda model, hidden: model.predictions.LayerNorm(
            model.predictions.activation(model.predictions.dense(hidden))
        ),
        pair_head=lambda model: model.sop_classifier,
        embedding_projection="encoder.embedding_hidden_mapping_in",
    ),
    "electra": Backbone(
        transform=lambda model, hidden: model.generator_predictions(hidden),
        embedding_projection="embeddings_project",
    ),
    "modernbert": Backbone(
        transform=lambda model, hidden: model.head(hidden),
        rotary=True,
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
