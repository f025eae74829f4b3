"""Predicts tokens: those that were masked, or each next one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForPreTraining

from mlm_recipe.config.recipe import TARGET_KINDS
from mlm_recipe.models.backbones import backbone_of, is_causal
from mlm_recipe.models.inputs import Inputs
from mlm_recipe.models.kernels.cross_entropy import (
    Sampling,
    Scores,
    compiled_scorer,
    linear_cross_entropy,
    plain_cross_entropy,
)
from mlm_recipe.models.kernels.layers import pick
from mlm_recipe.models.model import PretrainingModel, Sums

CHECKED_ONE_IN = 32
ROW_MULTIPLE = (
    32  # a CPU builds a kernel for each new size of product, so the targets are padded to few sizes
)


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

    def _take_paths(self, paths: frozenset[str]) -> None:
        super()._take_paths(paths)
        self._fused_scorer = compiled_scorer(**self._compiling) if "compile" in paths else None

    def _sums(self, inputs: Inputs) -> Sums:
        return self.predict(inputs)[0]

    def predict(self, inputs: Inputs, sampling: Sampling | None = None) -> tuple[Sums, Scores]:
        """The sums, and each target's own scores."""
        ids, has_pairs = inputs.input_ids, inputs.pair_labels is not None
        scored, padding = inputs.targets - int(self.objective == "clm"), -len(inputs.targets) % ROW_MULTIPLE
        rows = len(scored) + padding
        # First positions serve as padding, and then come once each for the pair head.
        firsts = torch.arange(-padding, len(ids) * has_pairs, device=ids.device) % len(ids) * ids.shape[1]
        scored = torch.cat([scored, firsts])
        whole = self.encode(ids, **inputs.layout) if inputs.pools else None
        hidden = self.encode(ids, **inputs.layout, scored=scored) if whole is None else pick(whole, scored)
        hidden = hidden.squeeze(0)
        transformed = self.backbone.transform(self.stock, hidden[:rows] if has_pairs else hidden)
        sums, scores = self._token_sums(transformed, inputs, sampling)
        if inputs.pair_labels is not None:
            sums |= self._pair_sums(self._pair_logits(hidden[rows:]), inputs.pair_labels)
        return sums | ({} if whole is None else self._pooled_sums(whole, inputs)), scores

    def best_guesses(self, inputs: Inputs) -> Tensor:
        """The likeliest token at each target."""
        scored = inputs.targets - 1 if self.objective == "clm" else inputs.targets
        hidden = self.encode(inputs.input_ids, **inputs.layout, scored=scored)[0]
        return self.stock.get_output_embeddings()(self.backbone.transform(self.stock, hidden)).argmax(1)

    def target_losses(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        return self.predict(Inputs(input_ids, labels, self.find_targets(labels), attention_mask))[1].losses

    def _token_sums(self, hidden: Tensor, inputs: Inputs, sampling: Sampling | None) -> tuple[Sums, Scores]:
        task, decoder = self.objective, self.stock.get_output_embeddings()
        labels = inputs.target_labels
        candidates, correction = inputs.candidates, inputs.log_q_correction
        if candidates is None or correction is None:
            scores = self._score(hidden, decoder.weight, decoder.bias, labels, sampling)
            return self._exact_sums(inputs, labels, scores), scores
        bias = correction if decoder.bias is None else correction + decoder.bias.index_select(0, candidates)
        weight = embedding(candidates, decoder.weight, sparse=self.joins_dense_gradient(decoder.weight))
        places = torch.searchsorted(candidates, labels)
        sampling = sampling and Sampling(sampling.draws, sampling.is_allowed[candidates])
        scores = self._score(hidden, weight, bias, places, sampling)
        sums = {f"{task}_loss_sum": scores.loss_sum, f"{task}_count": len(labels)}
        return sums | self._checked(hidden, labels), scores._replace(samples=candidates[scores.samples])

    def _score(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        sampling: Sampling | None = None,
    ) -> Scores:
        if "loss" not in self.fast_paths:
            return plain_cross_entropy(hidden, weight, bias, labels, sampling)
        return linear_cross_entropy(hidden, weight, bias, labels, sampling, self._fused_scorer)

    def _exact_sums(self, inputs: Inputs, labels: Tensor, scores: Scores) -> Sums:
        parts = {"loss_sum": scores.loss_sum, "correct": scores.is_correct.sum(), "count": len(labels)}
        sums = {f"{self.objective}_{part}": value for part, value in parts.items()}
        if self.objective == "mlm" and not self.training:
            sums |= self._by_kind(inputs.input_ids.flatten()[inputs.targets], labels, scores)
        if self.position_bands and not self.training:
            sums |= self._by_position(inputs, scores)
        return sums

    def _by_position(self, inputs: Inputs, scores: Scores) -> Sums:
        positions = inputs.targets % inputs.labels.shape[1]
        if inputs.position_ids is not None:
            positions = inputs.position_ids.flatten()[inputs.targets]
        bands = sum(positions >= start for start in self.position_bands[1:])
        return {
            f"band_{number}_{part}": (values * (bands == number)).sum()
            for number in range(len(self.position_bands))
            for part, values in (("loss_sum", scores.losses), ("count", torch.ones_like(positions)))
        }

    @torch.no_grad()
    def _checked(self, hidden: Tensor, labels: Tensor) -> Sums:
        """A few targets against all tokens, so that a sampled softmax still logs a true loss."""
        decoder = self.stock.get_output_embeddings()
        few = slice(len(labels) // 2 % CHECKED_ONE_IN, len(labels), CHECKED_ONE_IN)
        scores = self._score(hidden[few], decoder.weight, decoder.bias, labels[few])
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
