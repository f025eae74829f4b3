"""The public data collator."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from mlm_recipe.collation.examples import (
    PAIR_LABEL_NAMES,
    Example,
    ExamplePairs,
    ExampleWords,
    as_examples,
    padded_sequences,
)
from mlm_recipe.collation.masking import Batch, Masker, MaskingProbabilities
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.sampler import HELD_OUT_SEED
from mlm_recipe.config.checks import check_mix, checked_value
from mlm_recipe.config.recipe import corruption_shares
from mlm_recipe.corpus.tokenization.tokenizer import check_tokenizer
from mlm_recipe.messages import RecipeError


class PretrainingCollator:
    """Masks a batch for masked language modelling, and can form NSP or SOP pairs from it.

    Give it to any `Trainer` or `DataLoader` whose examples hold `input_ids`. Its batches suit stock
    `...ForMaskedLM`, `...ForPreTraining` and causal models as well as `build_model`'s.

    Args:
        tokenizer: A fast tokenizer with mask and pad tokens.
        objective: "mlm"; "rtd", which adds the draws that a generator samples with; or "clm",
            which masks nothing and labels every real token.
        masking: "token", "whole_word", "ngram", "span", "pmi", or your own function of a sequence.
        mlm_probability: Share of each sequence's real tokens that become targets.
        mask_replace_prob: Share of the targets that become the mask token (0.8).
        random_replace_prob: Share of the targets that become a random token (0.1). The rest stay.
        never_mask: Tokens that are never targets or random replacements.
        corpus: For "pmi", the training examples in which to count collocations.
        pair_task: "nsp" or "sop" makes one pair from each example, which should be a document.
        max_seq_length: The longest pair. The tokenizer's limit, or 512, if unset.
        seed: Seeds the draws, which are apart in each process, worker and epoch.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        objective: str = "mlm",
        masking: str | Callable[..., Any] = "token",
        mlm_probability: float = 0.15,
        mask_replace_prob: float | None = None,
        random_replace_prob: float | None = None,
        never_mask: Sequence[str] | None = None,
        corpus: Iterable[Example | Sequence[int]] | None = None,
        pair_task: str = "none",
        max_seq_length: int | None = None,
        seed: int = 0,
    ) -> None:
        objective, pair_task = checked_value("objective", objective), checked_value("pair_task", pair_task)
        masking = masking if callable(masking) else checked_value("masking", masking)
        check_mix(objective, pair_task, masking)
        check_tokenizer(tokenizer, objective)
        if (masking == "pmi") != (corpus is not None):
            raise RecipeError("masking 'pmi' counts collocations in `corpus`. Give both, or neither.")
        shares = corruption_shares(mask_replace_prob, random_replace_prob)
        probabilities = MaskingProbabilities(checked_value("mlm_probability", mlm_probability), *shares)
        self.tokenizer, self.objective, self.seed = tokenizer, objective, seed
        self._masker = Masker.of(
            tokenizer, objective, masking, probabilities, checked_value("never_mask", never_mask)
        )
        self._words = None if masking == "token" else ExampleWords(tokenizer, corpus)
        self._pairs = None
        if pair_task != "none":
            length = max_seq_length or min(tokenizer.model_max_length, 512)
            self._pairs = ExamplePairs(tokenizer, pair_task, length, self._words)
        self._calls = 0

    def __call__(self, examples: Sequence[Example | Sequence[int]]) -> Batch:
        worker = torch.utils.data.get_worker_info()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._calls += 1
        # A worker's copy restarts its count each epoch, but its seed from torch is new each time.
        keys = hashed(
            Purpose.SEQUENCE,
            self.seed,
            rank,
            worker.seed if worker else 0,
            self._calls,
            np.arange(len(examples)),
        )
        return self._collate(list(as_examples(examples)), keys)

    def _collate(self, examples: Sequence[Example], keys: np.ndarray) -> Batch:
        if self._pairs is not None:
            sequences = self._pairs.sequences(examples, keys)
        else:
            sequences = padded_sequences(examples, self.tokenizer.pad_token_id, keys, self._words)
        batch = self._masker.batch(sequences)
        del batch["position_ids"]
        batch["attention_mask"] = batch.pop("document_ids")
        if self.objective == "clm":  # GPT-2 would add the embeddings of tokens 0 and 1 for them
            batch.pop("token_type_ids", None)
        if (
            sequences.pair_labels is not None
        ):  # under BERT's name and ALBERT's, since each ignores the other's
            batch |= dict.fromkeys(PAIR_LABEL_NAMES, batch["next_sentence_label"])
        return batch


class FixedExamples:
    """A user's held-out data set, with masks that follow from the examples' places alone."""

    def __init__(self, dataset: Any, collator: PretrainingCollator) -> None:
        self.dataset, self.collator = dataset, copy.copy(collator)
        self.collator._masker = collator._masker.held_out()

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, positions: range) -> Batch:
        keys = hashed(Purpose.SEQUENCE, HELD_OUT_SEED, np.asarray(positions))
        return self.collator._collate(list(as_examples(self.dataset[at] for at in positions)), keys)
