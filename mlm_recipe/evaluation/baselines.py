"""The loss to beat."""

import numpy as np

from mlm_recipe.corpus.preparing import Corpus
from mlm_recipe.corpus.tokenizer import maskable_table

MOST_TOKENS = 5_000_000


def word_frequency_loss(corpus: Corpus, never_mask: list[str] | None = None) -> float:
    """The held-out loss of ignoring context and guessing by the training text's counts, plus one."""
    ordinary = maskable_table(corpus.tokenizer, never_mask)
    counts = corpus.token_counts[ordinary] + 1
    sample = corpus.held_out.ids[:: 1 + len(corpus.held_out.ids) // MOST_TOKENS]
    seen = np.bincount(sample, minlength=len(corpus.token_counts))[ordinary]
    return float(-(seen * np.log(counts / counts.sum())).sum() / max(1, seen.sum()))
