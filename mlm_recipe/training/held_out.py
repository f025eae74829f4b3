"""Runs a model over held-out batches, during training or after it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import DistributedType
from accelerate.utils import gather_object
from torch.nn.utils.rnn import pad_sequence

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.held_out import FixedBatches, MaskedSequences
from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.sampler import ShuffledStream
from mlm_recipe.corpus.statistics import count_tokens
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.vocabulary import id_count
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.training.metrics import MetricSums, TokenCounter, Totals


@dataclass(frozen=True)
class HeldOutScorer:
    """Each sequence counts once."""

    model: PretrainingModel
    batch_size: int
    device: torch.device | str
    autocast: Callable[[], Any]
    accelerator: Any = None
    unigram_losses: torch.Tensor | None = None  # for each id, if that baseline is to be scored too

    def _batches(self, data: FixedBatches, positions: range) -> Iterator[tuple[range, Batch]]:
        """This process's, for which the model is in evaluation mode."""
        size, accelerator, was_training = self.batch_size, self.accelerator, self.model.training
        rank, processes = (accelerator.process_index, accelerator.num_processes) if accelerator else (0, 1)
        is_sharded = accelerator is not None and accelerator.distributed_type == DistributedType.FSDP
        self.model.eval()
        for first in range(0, len(positions), size * processes):
            mine = positions[first + size * rank :][:size]
            if mine or is_sharded:  # every process must help to gather a sharded layer
                batch = data.batch(mine or range(1))
                yield mine, {name: value.to(self.device) for name, value in batch.items()}
        self.model.train(was_training)

    @torch.no_grad()
    def group_totals(self, data: FixedBatches, groups: int, most: int | None = None) -> list[Totals]:
        """Returns the totals of equal runs of the first sequences. With few sequences, some are empty."""
        objective = self.model.objective
        token_counter = TokenCounter(objective.tokenizer)
        size = min(len(data), most or len(data))
        edges = [math.ceil(size * group / groups) for group in range(groups + 1)]
        found = []
        for start, end in itertools.pairwise(edges):
            sums = MetricSums()
            for mine, batch in self._batches(data, range(start, end)):
                with self.autocast():
                    own = self.model(**batch)["sums"] | token_counter(batch)
                if self.unigram_losses is not None:
                    own |= objective.unigram_sums(batch, self.unigram_losses)
                sums.add(own if mine else {})
            found.append(sums.totals(self.accelerator))
        return found

    def totals(self, data: FixedBatches) -> Totals:
        return self.group_totals(data, groups=1)[0]

    def text_totals(
        self,
        streams: Sequence[ShuffledStream],
        collator: PretrainingCollator,
        groups: int = 1,
        most: int | None = None,
    ) -> list[Totals]:
        """Returns each group's totals for a text's `held_out_streams`. Its pairs score only the pair head."""
        found, *pairs = (self.group_totals(MaskedSequences(x, collator), groups, most) for x in streams)
        own = tuple(f"{each.name}_" for each in self.model.objectives if each.forms_pairs)
        for totals, *others in zip(found, *pairs, strict=True):
            totals.update({name: each[name] for each in others for name in each if name.startswith(own)})
        return found

    @torch.no_grad()
    def guesses(self, data: FixedBatches) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest tokens and the labels, of all processes and in the data's order."""
        found, filler = [], self.model.networks[-1]
        for positions, batch in self._batches(data, range(len(data))):
            labels, batch = batch["labels"], filler.with_targets(batch)
            with self.autocast():
                best = labels.flatten().index_copy(0, batch["targets"], filler.target_logits(batch).argmax(1))
            found.append((positions.start, torch.stack([best.view_as(labels), labels], 2).cpu()))
        parts = sorted(gather_object(found), key=lambda pair: pair[0])
        sequences = [each for _, part in parts for each in part]
        both = pad_sequence(sequences, batch_first=True, padding_value=UNSCORED).numpy()
        return both[..., 0], both[..., 1]


def control_metrics(
    objectives: Sequence[Any], streams: Sequence[ShuffledStream], store: TokenStore
) -> dict[str, float]:
    """Returns what rules with no model score on the pairs among the `held_out_streams` of a store."""
    metrics: dict[str, float] = {}
    formers = (objective for objective in objectives if objective.forms_pairs)
    for objective, pairs in zip(formers, streams[1:], strict=False):
        metrics |= objective.control_metrics(pairs, count_tokens(store, id_count(objective.tokenizer)))
    return metrics
