"""Turns intact rows into a batch: the model's input, and labels at the targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.collation.rows import Rows
from mlm_recipe.collation.schemes import Scheme, Targets, choose_tokens, scheme_for
from mlm_recipe.config.recipe import Recipe, corruption_shares
from mlm_recipe.corpus.tokenizer import maskable_table

UNSCORED = -100
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class MaskingRates:
    targets: float = 0.15  # of the real tokens
    mask: float = 0.8  # of the targets
    random: float = 0.1  # of the targets


@dataclass(frozen=True)
class Masker:
    """Every draw follows from the rows' keys, so equal rows give equal batches."""

    objective: str
    scheme: Scheme
    rates: MaskingRates
    mask_id: int | None
    is_maskable: np.ndarray  # by id
    replacements: np.ndarray
    held_out_rates: MaskingRates = field(default_factory=MaskingRates)

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        objective: str,
        masking: str | Callable[..., Any],
        rates: MaskingRates,
        never_mask: Sequence[str] | None,
    ) -> Self:
        is_maskable = maskable_table(tokenizer, None if objective == "clm" else never_mask)
        mask_id = None if objective == "clm" else tokenizer.mask_token_id
        return cls(objective, scheme_for(masking), rates, mask_id, is_maskable, np.flatnonzero(is_maskable))

    @classmethod
    def from_recipe(cls, tokenizer: Any, recipe: Recipe) -> Self:
        shares = corruption_shares(recipe.mask_replace_prob, recipe.random_replace_prob)
        rates = MaskingRates(recipe.mlm_probability, *shares)
        masker = cls.of(tokenizer, recipe.objective, recipe.masking, rates, recipe.never_mask)
        shares = corruption_shares(recipe.eval_mask_replace_prob, recipe.eval_random_replace_prob)
        return replace(masker, held_out_rates=MaskingRates(recipe.eval_mlm_probability, *shares))

    def held_out(self) -> Self:
        """Single tokens at the held-out rates, whatever training does, so that runs compare."""
        return replace(self, scheme=choose_tokens, rates=self.held_out_rates)

    def batch(self, rows: Rows, rate: float | None = None) -> Batch:
        maskable = self.is_maskable.take(rows.input_ids)
        if rows.is_allowed is not None:
            maskable &= rows.is_allowed
        if self.objective == "clm":
            # As in `transformers`, a label stands at its own token and the model looks one ahead.
            is_target = maskable & (rows.position_ids > 0)
            arrays = {"input_ids": rows.input_ids, "labels": np.where(is_target, rows.input_ids, UNSCORED)}
        else:
            arrays = self._corrupt(rows, self.scheme(rows, maskable, rate or self.rates.targets))
        optional = {"token_type_ids": rows.token_type_ids, "next_sentence_label": rows.pair_labels}
        arrays |= {"document_ids": rows.document_ids, "position_ids": rows.position_ids}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _corrupt(self, rows: Rows, targets: Targets) -> dict[str, np.ndarray]:
        at, keys, rates, shape = targets.at, rows.keys, self.rates, rows.input_ids.shape
        corrupted, labels = rows.input_ids.flatten(), np.full(rows.input_ids.size, UNSCORED)
        labels[at] = corrupted[at]
        row = at // shape[1]
        row_start = row * shape[1]
        fate = uniform(hashed(Purpose.CORRUPTION, keys)[row], targets.first - row_start)
        corrupted[at[fate < rates.mask]] = self.mask_id
        swap = np.flatnonzero((fate >= rates.mask) & (fate < rates.mask + rates.random))
        address = hashed(Purpose.REPLACEMENT, keys)[row[swap]], at[swap] - row_start[swap]
        corrupted[at[swap]] = self.replacements[below(len(self.replacements), *address)]
        arrays = {"input_ids": corrupted, "labels": labels}
        if self.objective == "rtd":  # the generator samples with these, so no hardware detail enters
            arrays["sample_draws"] = np.zeros(len(labels), dtype=np.float32)
            arrays["sample_draws"][at] = uniform(hashed(Purpose.SAMPLE, keys)[row], at - row_start)
        return {name: array.reshape(shape) for name, array in arrays.items()}
