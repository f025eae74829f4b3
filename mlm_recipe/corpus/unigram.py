"""The loss to beat."""

import numpy as np

from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.tokenization.tokenizer import maskable_table

MOST_TOKENS = 5_000_000


def unigram_loss(corpus: Corpus, never_mask: list[str] | None = None) -> float:
    """The loss of ignoring context and guessing by the training text's counts: on held-out text, if any."""
    scored = maskable_table(corpus.tokenizer, never_mask)
    counts, texts = corpus.token_counts[scored] + 1, [t for t in corpus.trained if t.held_out.documents]
    if not texts:
        return float(-(counts * np.log(counts / counts.sum())).sum() / counts.sum())
    losses = []
    for text in texts:
        sample = text.held_out.ids[:: 1 + len(text.held_out.ids) // MOST_TOKENS]
        seen = np.bincount(sample, minlength=len(scored))[scored]
        losses.append(-(seen * np.log(counts / counts.sum())).sum() / max(1, seen.sum()))
    return float(np.average(losses, weights=[text.weight for text in texts]))
