"""A stock model, scored only at its targets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining
from transformers.utils import ModelOutput

from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.attention import TUNED, document_masks
from mlm_recipe.models.backbones import BACKBONES, Backbone
from mlm_recipe.models.cross_entropy import compute_dtype, linear_cross_entropy
from mlm_recipe.models.dropout import use_quick_dropout
from mlm_recipe.models.last_layer import LastLayer, pick

PAIR_HEAD_FILE = "pair_head.safetensors"
CHECKED_ONE_IN = 32


@dataclass
class PretrainingOutput(ModelOutput):
    """`loss` is this batch's mean MLM loss plus its mean pair loss. The rest add up across batches."""

    loss: Tensor | None = None
    mlm_loss_sum: Tensor | None = None
    mlm_correct: Tensor | None = None
    pair_loss_sum: Tensor | None = None
    pair_correct: Tensor | None = None
    # Under a sampled softmax a few targets are checked against all tokens, and give `mlm_correct`.
    checked_loss_sum: Tensor | None = None
    checked_count: int | None = None


class PairHead(nn.Module):
    """BERT's pooler and classifier, for backbones whose stock classes have none."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.classifier = nn.Linear(config.hidden_size, 2)
        for layer in (self.dense, self.classifier):
            nn.init.normal_(layer.weight, std=config.initializer_range)
            nn.init.zeros_(layer.bias)

    def forward(self, first_position: Tensor) -> Tensor:
        return self.classifier(self.dense(first_position).tanh())


class PretrainingModel(nn.Module):
    """Wraps `stock`, the `transformers` model that holds the weights and is what gets saved."""

    main_input_name = "input_ids"

    def __init__(self, config: Any, has_pair_task: bool) -> None:
        super().__init__()
        self.config, self.has_pair_task = config, has_pair_task
        self._compiled: Any = None
        stock_has_head = has_pair_task and self.backbone.pair_head is not None
        self.stock = (AutoModelForPreTraining if stock_has_head else AutoModelForMaskedLM).from_config(config)
        self.config = self.stock.config  # in case the stock class took a copy
        self.pair_head = PairHead(config) if has_pair_task and not stock_has_head else None
        # These change how the stock model computes, not what it computes or saves.
        self.stock.set_attn_implementation(TUNED)
        use_quick_dropout(self.stock)
        if self.backbone.narrowed_layer is not None:
            last = self.stock.base_model.get_submodule(self.backbone.layers)[-1]
            last.forward = LastLayer(last, self.backbone.narrowed_layer)

    @property
    def backbone(self) -> Backbone:
        return BACKBONES[self.config.model_type]

    @property
    def has_segment_embeddings(self) -> bool:
        return getattr(self.config, "type_vocab_size", 0) >= 2

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
        sentence_order_label: Tensor | None = None,
        document_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        targets: Tensor | None = None,
        candidates: Tensor | None = None,
        candidate_boosts: Tensor | None = None,
    ) -> PretrainingOutput:
        """Takes a stock batch, or a packed one with `document_ids` and `position_ids` from 0.

        `targets` are the flat positions of the labels; finding them here makes the host wait for the
        device. `candidates` are the sorted ids of a sampled softmax, whose logits get `candidate_boosts`.
        """
        scored = targets = find_targets(labels) if targets is None else targets
        pair_labels = sentence_order_label if next_sentence_label is None else next_sentence_label
        if pair_labels is not None:
            firsts = torch.arange(len(input_ids), device=input_ids.device) * input_ids.shape[1]
            scored = torch.cat([targets, firsts])
        documents = attention_mask if document_ids is None else document_ids
        hidden = self.encode(input_ids, documents, position_ids, token_type_ids, scored)[0]

        sums = self._mlm_sums(hidden[: len(targets)], labels.flatten()[targets], candidates, candidate_boosts)
        loss = sums["mlm_loss_sum"] / max(1, len(targets))
        if pair_labels is not None:
            logits = self._pair_logits(hidden[len(targets) :]).float()
            sums["pair_loss_sum"] = nn.functional.cross_entropy(logits, pair_labels, reduction="sum")
            sums["pair_correct"] = (logits.argmax(1) == pair_labels).sum()
            loss = loss + sums["pair_loss_sum"] / (pair_labels != UNSCORED).sum().clamp(min=1)
        return PretrainingOutput(loss, **sums)

    def encode(
        self,
        input_ids: Tensor,
        document_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Tensor:
        """The last hidden states: of all rows, or as one row of the `scored` flat positions."""
        inputs = {"input_ids": input_ids}
        if document_ids is not None:
            dtype = compute_dtype(self.stock.get_input_embeddings().weight)
            inputs["attention_mask"] = document_masks(document_ids, self.config, dtype)
        # Rotary attention depends only on distances, so its positions need not restart.
        if position_ids is not None and not self.backbone.rotary:
            inputs["position_ids"] = position_ids + self.backbone.first_position(self.config.pad_token_id)
        if token_type_ids is not None and self.has_segment_embeddings:
            inputs["token_type_ids"] = token_type_ids
        # A compiled backbone must see the same shapes at every step, and the number of targets varies.
        if scored is not None and len(scored) and self.backbone.narrowed_layer and self._compiled is None:
            return self.stock.base_model(**inputs, scored=scored)[0]
        hidden = (self._compiled or self.stock.base_model)(**inputs)[0]
        return hidden if scored is None else pick(hidden, scored)

    def compile_backbone(self, **settings: Any) -> None:
        """`torch.compile` for the part whose shapes are static. Names and saved weights stay stock."""
        self._compiled = torch.compile(self.stock.base_model.__call__, **settings)

    def _mlm_sums(
        self, hidden: Tensor, labels: Tensor, candidates: Tensor | None, boosts: Tensor | None
    ) -> dict[str, Any]:
        hidden, decoder = self.backbone.transform(self.stock, hidden), self.stock.get_output_embeddings()
        if candidates is None or boosts is None:
            loss, correct = linear_cross_entropy(hidden, decoder.weight, decoder.bias, labels)
            return {"mlm_loss_sum": loss, "mlm_correct": correct}
        bias = boosts if decoder.bias is None else boosts + decoder.bias.index_select(0, candidates)
        weight = decoder.weight.index_select(0, candidates)
        loss, _ = linear_cross_entropy(hidden, weight, bias, torch.searchsorted(candidates, labels))
        few = slice(len(labels) // 2 % CHECKED_ONE_IN, None, CHECKED_ONE_IN)
        with torch.no_grad():
            checked, correct = linear_cross_entropy(hidden[few], decoder.weight, decoder.bias, labels[few])
        return {
            "mlm_loss_sum": loss,
            "mlm_correct": correct,
            "checked_loss_sum": checked,
            "checked_count": len(labels[few]),
        }

    def _pair_logits(self, first_positions: Tensor) -> Tensor:
        if self.pair_head is not None:
            return self.pair_head(first_positions)
        if not self.has_pair_task or self.backbone.pair_head is None:
            raise RecipeError(
                "The batch has pair labels but the model has no pair head. Build it with pair_task."
            )
        return self.backbone.pair_head(self.stock, first_positions)

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a stock checkpoint. A pair head that the stock class lacks goes in a side file."""
        self.stock.save_pretrained(folder)
        if self.pair_head is not None:
            save_file(self.pair_head.state_dict(), Path(folder, PAIR_HEAD_FILE))

    def load_weights(self, folder: str | Path) -> None:
        """The reverse of `save_pretrained`."""
        saved, report = type(self.stock).from_pretrained(folder, output_loading_info=True)
        if report["missing_keys"]:
            raise RecipeError(
                f"{folder} lacks the weights {sorted(report['missing_keys'])}. Use another checkpoint."
            )
        self.stock.load_state_dict(saved.state_dict())
        if self.pair_head is not None:
            self.pair_head.load_state_dict(load_file(Path(folder, PAIR_HEAD_FILE)))

    def __getattr__(self, name: str) -> Any:
        # The Trainer calls this switch, under a name that depends on its version.
        if name.endswith("_checkpointing_enable"):
            return getattr(self.stock, name)
        return super().__getattr__(name)


def find_targets(labels: Tensor) -> Tensor:
    return (labels.flatten() != UNSCORED).nonzero()[:, 0]
