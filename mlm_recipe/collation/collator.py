"""The collator: examples or sequences in, a masked batch out."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mlm_recipe.collation.examples import (
    PAIR_LABEL_NAMES,
    ExampleDocuments,
    ExampleWords,
    as_examples,
    padded_sequences,
)
from mlm_recipe.collation.masking import Batch, Masker, MaskingProbabilities
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.pair_mix import PairMix
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.sampler import HELD_OUT_SEED
from mlm_recipe.collation.template import Template
from mlm_recipe.config.checks import check_mix, check_shares
from mlm_recipe.config.keys import checked_value
from mlm_recipe.config.recipe import MASKING_KEYS, SHARE_KEYS, Recipe, corruption_shares
from mlm_recipe.corpus.tokenization.tokenizer import check_tokenizer
from mlm_recipe.messages import RecipeError

USUAL_LENGTH = 512  # of the sequences that it forms itself


class PretrainingCollator:
    """Masks a batch for masked language modelling, and can pack it or form NSP or SOP pairs from it.

    Give it to any `Trainer` or `DataLoader` whose examples are strings, or hold `text` or `input_ids`.
    Unless packed, its batches suit stock `...ForMaskedLM`, `...ForPreTraining` and causal models as well
    as `build_model`'s.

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
        packing: Cuts the examples into full sequences, in which documents cannot attend to one another.
        copy_share: With `packing`, the share of sequences that pair passages with partly swapped copies.
        contrast_share: With `packing`, the share whose mean vector must find a nearby crop among the batch's.
        max_seq_length: The length of packed sequences and the longest pair: if unset, 512 or the model's
            limit. Other examples are refused beyond it, or under `PretrainingTrainer` beyond that limit.
        eval_mlm_probability: `mlm_probability` for `PretrainingTrainer`'s held-out text.
        eval_mask_replace_prob: `mask_replace_prob` for that text.
        eval_random_replace_prob: `random_replace_prob` for that text.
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
        corpus: Iterable[Any] | None = None,
        pair_task: str = "none",
        packing: bool = False,
        copy_share: float = 0.0,
        contrast_share: float = 0.0,
        max_seq_length: int | None = None,
        eval_mlm_probability: float = 0.15,
        eval_mask_replace_prob: float | None = None,
        eval_random_replace_prob: float | None = None,
        seed: int = 0,
    ) -> None:
        objective, pair_task = checked_value("objective", objective), checked_value("pair_task", pair_task)
        masking = masking if callable(masking) else checked_value("masking", masking)
        check_mix(objective, pair_task, masking)
        check_tokenizer(tokenizer, objective)
        if (masking == "pmi") != (corpus is not None):
            raise RecipeError("masking 'pmi' counts collocations in `corpus`. Give both, or neither.")
        if packing and pair_task != "none":
            raise RecipeError("A pair fills a sequence by itself. Remove packing or pair_task.")
        self.copy_share = checked_value("copy_share", copy_share) or 0.0
        self.contrast_share = checked_value("contrast_share", contrast_share) or 0.0
        check_shares(objective, pair_task, *(shares := (self.copy_share, self.contrast_share)))
        if any(shares) and not packing:
            raise RecipeError("copy_share and contrast_share work on packed sequences. Add packing=True.")
        self._pair_mix = PairMix.of(tokenizer, *shares) if any(shares) else None
        self.tokenizer, self.objective, self.pair_task, self.seed = tokenizer, objective, pair_task, seed
        self._masker = Masker.of(
            tokenizer,
            objective,
            masking,
            _probabilities("", mlm_probability, mask_replace_prob, random_replace_prob),
            _probabilities("eval_", eval_mlm_probability, eval_mask_replace_prob, eval_random_replace_prob),
            checked_value("never_mask", never_mask),
        )
        self._words = None if masking == "token" else ExampleWords(tokenizer, corpus)
        self._packing, self._is_held_out, self._calls = packing, False, 0
        self._asked_length, self._limit = max_seq_length, max_seq_length or tokenizer.model_max_length
        if packing or pair_task != "none":
            Template.of(tokenizer, pair=not packing).room(self._length)

    def __call__(
        self,
        examples: Sequence[Any] | Sequences,
        mlm_probability: float | None = None,
        negatives: Sequences | None = None,
    ) -> Batch:
        """A run passes `Sequences` of its prepared corpus, whose draws follow from their positions."""
        if isinstance(examples, Sequences):
            if self._pair_mix is None:
                return self._masker.batch(examples, mlm_probability)
            mixed, labels = self._pair_mix(examples, negatives or examples)
            batch = self._masker.batch(mixed, mlm_probability)
            batch |= {name: torch.from_numpy(array) for name, array in labels.items()}
            if self.copy_share:
                batch["match_labels"] = torch.from_numpy(self._pair_mix.matches(batch))
            return batch
        worker = torch.utils.data.get_worker_info()
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._calls += 1
        # A worker's copy restarts its count each epoch, but its seed from torch is new each time.
        address = (self.seed, rank, worker.seed if worker else 0, self._calls, np.arange(len(examples)))
        return self._collate(examples, hashed(Purpose.SEQUENCE, *address), mlm_probability)

    def _collate(self, items: Sequence[Any], keys: np.ndarray, mlm_probability: float | None = None) -> Batch:
        examples = list(as_examples(items, self.tokenizer))
        if self.pair_task != "none":
            sequences = self._documents.pairs(examples, keys, self.pair_task, self._length)
        elif self._packing:  # held-out documents stay apart, so that the batch size changes no mask
            sequences = self._documents.pieces(examples, keys, self._length, not self._is_held_out)
        else:
            sequences = padded_sequences(examples, self.tokenizer.pad_token_id, keys, self._words)
        if (length := sequences.input_ids.shape[1]) > self._limit:
            fix = "Lower max_seq_length"
            if self.pair_task == "none" and not self._packing:
                fix = "Give the collator packing=True to cut it into sequences, or truncate it"
            raise RecipeError(
                f"An example has {length:,} tokens, and the model takes {self._limit:,}. {fix}."
            )
        batch = self(sequences, mlm_probability)
        if not self._packing:
            del batch["position_ids"]
            batch["attention_mask"] = batch.pop("document_ids")
        if self.objective == "clm":  # GPT-2 would add the embeddings of tokens 0 and 1 for them
            batch.pop("token_type_ids", None)
        if sequences.pair_labels is not None:  # BERT and ALBERT each ignore the other's name
            batch |= dict.fromkeys(PAIR_LABEL_NAMES, batch["next_sentence_label"])
        return batch

    @property
    def _length(self) -> int:
        return self._asked_length or min(self.tokenizer.model_max_length, self._limit, USUAL_LENGTH)

    @cached_property
    def _documents(self) -> ExampleDocuments:
        return ExampleDocuments(self.tokenizer, self._words, self.pair_task != "none")


def _probabilities(
    prefix: str, targets: float, mask: float | None, random: float | None
) -> MaskingProbabilities:
    shares = corruption_shares(mask, random, prefix)
    return MaskingProbabilities(checked_value(f"{prefix}mlm_probability", targets), *shares)


def recipe_collator(tokenizer: Any, recipe: Recipe) -> PretrainingCollator:
    scheduled = ("final_mlm_probability", "static_mask_copies")  # by the budget and by the sampler
    keys = {*MASKING_KEYS, *SHARE_KEYS, "objective", "pair_task", "max_seq_length"}.difference(scheduled)
    # A prepared corpus has its collocations marked already, each as one word.
    masking = "whole_word" if recipe.masking == "pmi" else recipe.masking
    settings = {key: getattr(recipe, key) for key in keys}
    return PretrainingCollator(tokenizer, masking=masking, packing=recipe.pair_task == "none", **settings)


def held_out_collator(collator: PretrainingCollator) -> PretrainingCollator:
    """Masks single tokens at the held-out probabilities and makes no copies, so that runs compare."""
    copied = copy.copy(collator)
    copied._masker, copied._is_held_out, copied._pair_mix = collator._masker.held_out(), True, None
    return copied


def limit_length(collator: PretrainingCollator, most_positions: int) -> None:
    collator._limit = most_positions


class FixedExamples:
    """A user's held-out data set, with masks that follow from the examples' places alone."""

    def __init__(self, dataset: Any, collator: PretrainingCollator) -> None:
        self.dataset, self.collator = dataset, held_out_collator(collator)

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, positions: range) -> Batch:
        keys = hashed(Purpose.SEQUENCE, HELD_OUT_SEED, np.asarray(positions))
        return self.collator._collate([self.dataset[at] for at in positions], keys)
