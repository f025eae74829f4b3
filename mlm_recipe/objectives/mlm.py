"""Masked language modelling (BERT): name the tokens that were hidden."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch, scheme_for
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.config.recipe import corruption_shares
from mlm_recipe.corpus.tokenization.vocabulary import maskable_table, spare_bytes
from mlm_recipe.messages import RecipeError
from mlm_recipe.objectives.base import UNIGRAM_BASELINE, Arrays, Loss, MainObjective, Sums, Totals, summed


class MaskedLM(MainObjective):
    losses: tuple[Loss, ...] = (
        Loss("mlm", "MLM", baseline=UNIGRAM_BASELINE, description="MLM: naming the token at each target"),
    )
    loss_parts = ("mlm_masked", "mlm_random", "mlm_kept")
    description, judged_at = "masked language modelling", "at [MASK] positions"
    default_model_type = "modernbert"
    masks = fills_masks = gets_auxiliaries = True
    keys: tuple[str, ...] = (
        "mlm_probability", "final_mlm_probability", "mask_replace_prob", "random_replace_prob", "never_mask",
        "static_mask_copies", "eval_mlm_probability", "eval_mask_replace_prob", "eval_random_replace_prob",
    )  # fmt: skip
    score_labels: Mapping[str, str] = {
        "eval_mlm_masked_loss": "Held-out loss at [MASK] positions",
        "eval_mlm_masked_accuracy": "Held-out accuracy at [MASK] positions",
        "initial_eval_mlm_masked_loss": "Held-out loss at [MASK] positions, at the start",
        "eval_mlm_loss": "Held-out MLM loss, over all targets",
        "eval_mlm_accuracy": "Held-out MLM accuracy, over all targets",
        "initial_eval_mlm_loss": "Held-out MLM loss at the start",
        "eval_mlm_random_loss": "Loss where a target was a random token",
        "eval_mlm_kept_loss": "Loss where a target was kept",
        "initial_eval_general_mlm_loss": "MLM loss on general text at the start",
        "eval_general_mlm_loss": "MLM loss on general text",
    }

    def check_config(self, config: Any, max_seq_length: int) -> None:
        from mlm_recipe.models.backbones import is_causal

        if is_causal(config):
            raise RecipeError(
                f"objective {self.recipe.objective} needs an encoder, which sees both sides of a token, and "
                f"this model_type {config.model_type} is a decoder. Set objective to clm, or choose an "
                "encoder without is_decoder."
            )

    @property
    def target_share(self) -> float:
        return self.recipe.masking_probability(0.5)

    def set_up_batches(self) -> None:
        recipe = self.recipe
        self.scheme = scheme_for(recipe.masking)
        self.shares = corruption_shares(recipe.mask_replace_prob, recipe.random_replace_prob)
        self.is_maskable = maskable_table(self.tokenizer, recipe.never_mask)
        self.replacements = np.setdiff1d(np.flatnonzero(self.is_maskable), spare_bytes(self.tokenizer))
        self.mask_id = self.tokenizer.mask_token_id

    def targets(self, sequences: Sequences, probability: float | None) -> Arrays:
        """Every draw follows from the sequences' keys, so equal sequences give equal batches."""
        maskable, keys = sequences.allowed(self.is_maskable), sequences.keys
        at, first = self.scheme(sequences, maskable, probability or self.recipe.mlm_probability)
        (masked, random), shape = self.shares, sequences.input_ids.shape
        corrupted, labels = sequences.input_ids.flatten(), np.full(sequences.input_ids.size, UNSCORED)
        labels[at] = corrupted[at]
        sequence, column = np.divmod(at, shape[1])
        draw = uniform(hashed(Purpose.CORRUPTION, keys)[sequence], first - sequence * shape[1])
        corrupted[at[draw < masked]] = self.mask_id
        swap = np.flatnonzero((draw >= masked) & (draw < masked + random))
        address = hashed(Purpose.REPLACEMENT, keys)[sequence[swap]], column[swap]
        corrupted[at[swap]] = self.replacements[below(len(self.replacements), *address)]
        return {"input_ids": corrupted.reshape(shape), "labels": labels.reshape(shape)}

    def token_sums(self, network: Any, batch: Batch, prediction: Any) -> Sums:
        """A random token that happens to be the original counts as kept, which is what the model sees."""
        sums, scores = super().token_sums(network, batch, prediction), prediction.scores
        if network.training:
            return sums
        seen, labels = (batch[key].flatten()[batch["targets"]] for key in ("input_ids", "labels"))
        is_masked, is_kept = seen == self.tokenizer.mask_token_id, seen == labels
        for part, is_part in zip(self.loss_parts, (is_masked, ~is_masked & ~is_kept, is_kept), strict=True):
            sums |= summed(part, scores.losses, scores.is_correct, is_part)
        return sums

    def judged_part(self, totals: Totals) -> str:
        return "mlm_masked" if totals["mlm_masked_count"] else self.token_loss

    def unigram_sums(self, batch: Batch, unigram_losses: Any) -> Sums:
        labels = batch["labels"][batch["input_ids"] == self.tokenizer.mask_token_id]
        at_masks = unigram_losses[labels[labels != UNSCORED]].sum()
        return super().unigram_sums(batch, unigram_losses) | {"mlm_masked_unigram_sum": at_masks}

    def loss_to_judge(self, metrics: Mapping[str, Any]) -> float | None:
        """Kept targets would flatter the model."""
        return metrics.get("eval_mlm_masked_loss", super().loss_to_judge(metrics))
