"""The data collator."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from mlm_recipe.collation.masking import MaskingRates, choose_targets, corrupt
from mlm_recipe.collation.plain import PAIR_LABEL_NAMES, Example, PlainPairs, padded, padded_rows
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.rows import Rows
from mlm_recipe.collation.stream import HELD_OUT_SEED, RowStream
from mlm_recipe.config.checks import checked_value
from mlm_recipe.config.recipe import Recipe, corruption_shares
from mlm_recipe.corpus.tokenizer import check_tokenizer, id_count, ordinary_ids
from mlm_recipe.messages import RecipeError

Batch = dict[str, torch.Tensor]


class PretrainingCollator:
    """Masks a batch for masked language modelling, and can form NSP or SOP pairs from it.

    Give it to any `Trainer` or `DataLoader` whose examples hold `input_ids`. Its batches suit stock
    `...ForMaskedLM` and `...ForPreTraining` models as well as `build_model`'s.

    Args:
        tokenizer: A fast tokenizer with mask and pad tokens.
        mlm_probability: Share of each row's real tokens that become targets.
        mask_replace_prob: Share of the targets that become the mask token (0.8).
        random_replace_prob: Share of the targets that become a random token (0.1). The rest stay.
        pair_task: "nsp" or "sop" makes one pair from each example, which should be a document.
        max_seq_length: The longest pair. The tokenizer's limit, or 512, if unset.
        seed: Seeds the draws, which are apart in each process, worker and epoch.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        mlm_probability: float = 0.15,
        mask_replace_prob: float | None = None,
        random_replace_prob: float | None = None,
        pair_task: str = "none",
        max_seq_length: int | None = None,
        seed: int = 0,
    ) -> None:
        check_tokenizer(tokenizer)
        mlm_probability = checked_value("mlm_probability", mlm_probability)
        pair_task = checked_value("pair_task", pair_task)
        self.tokenizer, self.seed = tokenizer, seed
        self._rates = MaskingRates(
            mlm_probability, *corruption_shares(mask_replace_prob, random_replace_prob)
        )
        self._held_out_rates = MaskingRates(0.15, 0.8, 0.1)
        self._mask_id, self._pad_id = tokenizer.mask_token_id, tokenizer.pad_token_id
        self._ordinary_ids = np.array(ordinary_ids(tokenizer))
        self._is_ordinary = np.zeros(id_count(tokenizer), dtype=bool)
        self._is_ordinary[self._ordinary_ids] = True
        self._pairs = None
        if pair_task != "none":
            length = max_seq_length or min(tokenizer.model_max_length, 512)
            self._pairs = PlainPairs(tokenizer, ~self._is_ordinary, pair_task, length)
        self._calls = 0

    def __call__(self, examples: Sequence[Example | Sequence[int]]) -> Batch:
        worker = torch.utils.data.get_worker_info()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._calls += 1
        # A worker's copy restarts its count each epoch, but its seed from torch is new each time.
        keys = hashed(
            Purpose.ROW, self.seed, rank, worker.seed if worker else 0, self._calls, np.arange(len(examples))
        )
        return self._collate_examples(examples, keys)

    def _collate_examples(self, examples: Sequence[Any], keys: np.ndarray) -> Batch:
        examples = [example if hasattr(example, "keys") else {"input_ids": example} for example in examples]
        if "input_ids" not in examples[0]:
            raise RecipeError("The collator needs examples with input_ids. Tokenise the data set first.")
        if self._pairs is not None:
            rows, allowed = self._pairs.rows(examples, keys), None
        else:
            rows = padded_rows(examples, self._pad_id, keys)
            allowed = (rows.document_ids != 0) & (padded(examples, "special_tokens_mask", 1, 0) == 0)
        batch = self._collate_rows(rows, allowed)
        del batch["position_ids"]
        batch["attention_mask"] = batch.pop("document_ids")
        if rows.pair_labels is not None:  # under BERT's name and ALBERT's, since each ignores the other's
            batch |= dict.fromkeys(PAIR_LABEL_NAMES, batch["next_sentence_label"])
        return batch

    def _collate_rows(self, rows: Rows, allowed: np.ndarray | None = None) -> Batch:
        is_real = self._is_ordinary.take(rows.input_ids)
        targets = choose_targets(
            is_real if allowed is None else is_real & allowed, rows.keys, self._rates.targets
        )
        input_ids, labels = corrupt(
            rows.input_ids, targets, rows.keys, self._rates, self._mask_id, self._ordinary_ids
        )
        arrays = {
            "input_ids": input_ids,
            "labels": labels,
            "document_ids": rows.document_ids,
            "position_ids": rows.position_ids,
            "token_type_ids": rows.token_type_ids,
            "next_sentence_label": rows.pair_labels,
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}


class RunCollator:
    """The collator as a run uses it: every draw follows from a row's place, so batches are repeatable."""

    def __init__(self, collator: PretrainingCollator) -> None:
        self.collator = collator

    @classmethod
    def from_recipe(cls, tokenizer: Any, recipe: Recipe) -> Self:
        collator = PretrainingCollator(
            tokenizer,
            mlm_probability=recipe.mlm_probability,
            mask_replace_prob=recipe.mask_replace_prob,
            random_replace_prob=recipe.random_replace_prob,
        )
        shares = corruption_shares(recipe.eval_mask_replace_prob, recipe.eval_random_replace_prob)
        collator._held_out_rates = MaskingRates(recipe.eval_mlm_probability, *shares)
        return cls(collator)

    def held_out(self) -> Self:
        """The same with the held-out rates, which do not follow the training ones."""
        collator = copy.copy(self.collator)
        collator._rates = collator._held_out_rates
        return type(self)(collator)

    def batch(self, data: Any, positions: range) -> Batch:
        """The batch at `positions` of a `RowStream`, or of a plain held-out data set."""
        if isinstance(data, RowStream):
            return self.collator._collate_rows(data.read(positions))
        keys = hashed(Purpose.ROW, HELD_OUT_SEED, np.asarray(positions))
        return self.collator._collate_examples([data[position] for position in positions], keys)
