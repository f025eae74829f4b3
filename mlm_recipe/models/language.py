"""Predicts tokens: those that were masked, or each next one."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForPreTraining

from mlm_recipe.config.recipe import TARGET_KINDS
from mlm_recipe.models.backbones import backbone_of, is_causal
from mlm_recipe.models.cross_entropy import Sampling, Scores, linear_cross_entropy
from mlm_recipe.models.last_layer import LastLayer, pick
from mlm_recipe.models.pretraining import Inputs, PretrainingModel, Sums

CHECKED_ONE_IN = 32


def language_class(config: Any, has_pair_task: bool = False) -> Any:
    if is_causal(config):
        return AutoModelForCausalLM
    has_pair_head = has_pair_task and backbone_of(config.model_type).pair_head is not None
    return AutoModelForPreTraining if has_pair_head else AutoModelForMaskedLM


class LanguageModel(PretrainingModel):
    def __init__(self, stock: Any, objective: str, pair_task: str, mask_id: int) -> None:
        lacks_head = backbone_of(stock.config.model_type).pair_head is None
        super().__init__(stock, objective, {objective: 1.0}, pair_task, lacks_head)
        self.mask_id = mask_id
        if self._narrows and self.backbone.narrowed_layer is not None:
            last = self.stock.base_model.get_submodule(self.backbone.layers)[-1]
            last.forward = LastLayer(last, self.backbone.narrowed_layer)

    def _sums(self, inputs: Inputs) -> Sums:
        return self.predict(inputs)[0]

    def predict(self, inputs: Inputs, sampling: Sampling | None = None) -> tuple[Sums, Scores]:
        """The sums, and each target's own scores."""
        ids, targets = inputs.input_ids, len(inputs.targets)
        scored = inputs.targets - 1 if self.objective == "clm" else inputs.targets
        if inputs.pair_labels is not None:
            scored = torch.cat([scored, torch.arange(len(ids), device=ids.device) * ids.shape[1]])
        layout = inputs.document_ids, inputs.position_ids, inputs.token_type_ids
        whole = self.encode(ids, *layout) if inputs.pools else None
        hidden = (self.encode(ids, *layout, scored) if whole is None else pick(whole, scored))[0]
        sums, scores = self._token_sums(
            self.backbone.transform(self.stock, hidden[:targets]), inputs, sampling
        )
        if inputs.pair_labels is not None:
            sums |= self._pair_sums(self._pair_logits(hidden[targets:]), inputs.pair_labels)
        return sums | ({} if whole is None else self._pooled_sums(whole, inputs)), scores

    def best_guesses(self, inputs: Inputs) -> Tensor:
        """The likeliest token at each target."""
        scored = inputs.targets - 1 if self.objective == "clm" else inputs.targets
        ids = inputs.input_ids
        hidden = self.encode(ids, inputs.document_ids, inputs.position_ids, inputs.token_type_ids, scored)[0]
        return self.stock.get_output_embeddings()(self.backbone.transform(self.stock, hidden)).argmax(1)

    def target_losses(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        return self.predict(Inputs(input_ids, labels, self.find_targets(labels), attention_mask))[1].losses

    def _token_sums(self, hidden: Tensor, inputs: Inputs, sampling: Sampling | None) -> tuple[Sums, Scores]:
        task, decoder = self.objective, self.stock.get_output_embeddings()
        labels = inputs.labels.take(inputs.targets)
        candidates, correction = inputs.candidates, inputs.log_q_correction
        if candidates is None or correction is None:
            scores = linear_cross_entropy(hidden, decoder.weight, decoder.bias, labels, sampling)
            return self._exact_sums(inputs, labels, scores), scores
        bias = correction if decoder.bias is None else correction + decoder.bias.index_select(0, candidates)
        weight, places = decoder.weight.index_select(0, candidates), torch.searchsorted(candidates, labels)
        sampling = sampling and Sampling(sampling.draws, sampling.is_allowed[candidates])
        scores = linear_cross_entropy(hidden, weight, bias, places, sampling)
        sums = {f"{task}_loss_sum": scores.loss_sum, f"{task}_count": len(labels)}
        return sums | self._checked(hidden, labels), scores._replace(samples=candidates[scores.samples])

    def _exact_sums(self, inputs: Inputs, labels: Tensor, scores: Scores) -> Sums:
        parts = {"loss_sum": scores.loss_sum, "correct": scores.is_correct.sum(), "count": len(labels)}
        sums = {f"{self.objective}_{part}": value for part, value in parts.items()}
        if self.objective == "mlm" and not self.training:
            sums |= self._by_kind(inputs.input_ids.take(inputs.targets), labels, scores)
        return sums

    @torch.no_grad()
    def _checked(self, hidden: Tensor, labels: Tensor) -> Sums:
        """A few targets against all tokens, so that a sampled softmax still logs a true loss."""
        decoder = self.stock.get_output_embeddings()
        few = slice(len(labels) // 2 % CHECKED_ONE_IN, None, CHECKED_ONE_IN)
        scores = linear_cross_entropy(hidden[few], decoder.weight, decoder.bias, labels[few])
        return {
            "checked_loss_sum": scores.loss_sum,
            "checked_correct": scores.is_correct.sum(),
            "checked_count": len(labels[few]),
        }

    def _by_kind(self, seen: Tensor, labels: Tensor, scores: Scores) -> Sums:
        """A random token that happens to be the original counts as kept, which is what the model sees."""
        is_masked, is_kept = seen == self.mask_id, seen == labels
        parts = {"loss_sum": scores.losses, "correct": scores.is_correct, "count": torch.ones_like(labels)}
        kinds = dict(zip(TARGET_KINDS, (is_masked, ~is_masked & ~is_kept, is_kept), strict=True))
        return {
            f"mlm_{kind}_{part}": (values * is_kind).sum()
            for kind, is_kind in kinds.items()
            for part, values in parts.items()
        }

    def _pair_logits(self, first_positions: Tensor) -> Tensor:
        if self.pair_head is not None:
            return self.pair_head(first_positions)
        assert self.backbone.pair_head is not None
        return self.backbone.pair_head(self.stock, first_positions)
