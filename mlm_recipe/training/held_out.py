"""Runs a model over held-out batches, during training or after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import DistributedType
from accelerate.utils import gather_object
from torch.nn.utils.rnn import pad_sequence

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.held_out import FixedBatches, MaskedSequences, ShuffledWords
from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.run_data import RunData
from mlm_recipe.collation.sampler import ShuffledStream
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import unigram_loss
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.training.metrics import MetricSums, TokenCounter, Totals, mixed_metrics, position_metrics

MOST_PIECES_PER_WORD = 4


@dataclass(frozen=True)
class HeldOutScorer:
    """Each sequence counts once."""

    model: PretrainingModel
    batch_size: int
    device: torch.device | str
    autocast: Callable[[], Any]
    accelerator: Any = None

    def _batches(self, data: FixedBatches) -> Iterator[tuple[range, Batch]]:
        """This process's, for which the model is in evaluation mode."""
        size, accelerator, was_training = self.batch_size, self.accelerator, self.model.training
        rank, processes = (accelerator.process_index, accelerator.num_processes) if accelerator else (0, 1)
        is_sharded = accelerator is not None and accelerator.distributed_type == DistributedType.FSDP
        self.model.eval()
        for first in range(0, len(data), size * processes):
            mine = range(len(data))[first + size * rank :][:size]
            if mine or is_sharded:  # every process must help to gather a sharded layer
                batch = data.batch(mine or range(1))
                yield mine, {name: value.to(self.device) for name, value in batch.items()}
        self.model.train(was_training)

    @torch.no_grad()
    def totals(self, data: FixedBatches) -> Totals:
        sums, count_tokens = MetricSums(), TokenCounter(self.model.objective.tokenizer)
        for positions, batch in self._batches(data):
            with self.autocast():
                found = self.model(**batch)["sums"]
            sums.add(found | count_tokens(batch) if positions else {})
        return sums.totals(self.accelerator)

    def text_totals(self, streams: Sequence[ShuffledStream], collator: PretrainingCollator) -> Totals:
        """For a text's `held_out_streams`. Its pairs score only the pair head."""
        totals, *pairs = (self.totals(MaskedSequences(stream, collator)) for stream in streams)
        own = tuple(f"{each.name}_" for each in self.model.objectives if each.forms_pairs)
        totals.update({name: each[name] for each in pairs for name in each if name.startswith(own)})
        return totals

    @torch.no_grad()
    def guesses(self, data: FixedBatches) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest tokens and the labels, of all processes and in the data's order."""
        found, filler = [], self.model.networks[-1]
        for positions, batch in self._batches(data):
            labels, batch = batch["labels"], filler.with_targets(batch)
            with self.autocast():
                best = labels.flatten().index_copy(0, batch["targets"], filler.target_logits(batch).argmax(1))
            found.append((positions.start, torch.stack([best.view_as(labels), labels], 2).cpu()))
        parts = sorted(gather_object(found), key=lambda pair: pair[0])
        sequences = [each for _, part in parts for each in part]
        both = pad_sequence(sequences, batch_first=True, padding_value=UNSCORED).numpy()
        return both[..., 0], both[..., 1]


class HeldOutTexts:
    """A run's `eval_dataset`: each corpus's held-out sequences, and the controls that they are judged by."""

    def __init__(
        self,
        data: RunData,
        recipe: Recipe,
        is_at_end: Callable[[], bool],
        score_tasks: Callable[[], dict[str, float]],
    ) -> None:
        self.texts, self.is_at_end = data.held_out, is_at_end
        self.main = recipe.main_objective
        self.unigram_loss = unigram_loss(data.corpus, recipe.never_mask if self.main.masks else None)
        # Not where a "word" is a phrase or a gene, whose inside is much of what there is to learn.
        has_words = data.corpus.texts[0].stats["pieces_per_word"] < MOST_PIECES_PER_WORD
        self.checks_word_order = has_words and self.main.names_tokens and not recipe.model_name_or_path
        self.score_tasks = score_tasks

    def __len__(self) -> int:
        return len(self.texts)

    def metrics(self, scorer: HeldOutScorer, collator: PretrainingCollator) -> dict[str, float]:
        parts = [(text.name, text.weight, scorer.text_totals(text.streams, collator)) for text in self.texts]
        metrics = mixed_metrics(parts, scorer.model.objectives)
        metrics |= position_metrics(parts[0][2], scorer.model.networks[-1].position_bands)
        metrics |= self.score_tasks()
        if self.checks_word_order and self.is_at_end():
            shuffled = scorer.totals(ShuffledWords(self.texts[0].streams[0], collator))
            metrics["word_order_gain"] = self._loss(shuffled) - self._loss(parts[0][2])
        has_baseline = "loss" in metrics and self.main.names_tokens
        return metrics | ({"word_frequency_loss": self.unigram_loss} if has_baseline else {})

    def _loss(self, totals: Totals) -> float:
        return totals[f"{self.main.token_loss}_loss_sum"] / max(1, totals[f"{self.main.token_loss}_count"])
