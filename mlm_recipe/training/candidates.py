"""A sampled softmax: each step scores its targets against a part of the vocabulary.

In a small model the vocabulary projection is most of the work. A step's candidates are all of its
targets, in any process, and a random draw that favours common tokens. A drawn token's logit is
raised by the log of the number that it stands for, so the softmax's sum is right on average.
"""

import numpy as np
import torch

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.randomness import Purpose, uniform
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.models.init.counts import smoothed_counts
from mlm_recipe.training.distributed import ProcessGroup

FLATTENING = 0.75  # the power of the counts that the probabilities follow


class CandidateSampler:
    def __init__(
        self,
        token_counts: np.ndarray,
        vocab_size: int,
        drawn: int,
        seed: int,
        group: ProcessGroup | None = None,
    ) -> None:
        self.group = group
        weights = smoothed_counts(token_counts, vocab_size) ** FLATTENING
        # The commonest are certain, and the rest share what is left of `drawn` in proportion.
        descending = np.sort(weights)[::-1]
        scales = (drawn - np.arange(vocab_size)) / np.cumsum(descending[::-1])[::-1]
        self.probabilities = np.minimum(1.0, weights * scales.max())
        self.correction, self.seed = -np.log(self.probabilities).astype(np.float32), seed
        self.latest_count = vocab_size

    def add_to(self, batches: list[Batch], step: int) -> None:
        """Gives the micro-batches of one step their candidates."""
        is_target = np.zeros(len(self.probabilities), dtype=bool)
        for batch in batches:
            labels = batch["labels"].numpy()
            is_target[labels[labels != UNSCORED]] = True
        if self.group is not None:
            is_target = self.group.any(is_target)
        draws = uniform(Purpose.CANDIDATES, self.seed, step, np.arange(len(is_target)))
        is_drawn = draws < self.probabilities
        ids = np.flatnonzero(is_target | is_drawn)
        correction = np.where(is_target[ids], np.float32(0), self.correction[ids])
        for batch in batches:
            batch.update(candidates=torch.from_numpy(ids), log_q_correction=torch.from_numpy(correction))
        self.latest_count = len(ids)


def candidate_sampler(
    recipe: Recipe, corpus: Corpus, vocab_size: int, group: ProcessGroup
) -> CandidateSampler | None:
    drawn = recipe.softmax_candidates
    return (
        CandidateSampler(corpus.token_counts, vocab_size, drawn, recipe.order_seed, group) if drawn else None
    )
