"""How well a pair task can be solved with no model, by the rare words that its two segments share."""

import numpy as np

from mlm_recipe.collation.sampler import ShuffledStream
from mlm_recipe.collation.template import Template

SEQUENCES_AT_ONCE = 256


def overlap_rule_accuracy(pairs: ShuffledStream, template: Template, token_counts: np.ndarray) -> float:
    """The best threshold on either half of the pairs is scored on the other half."""
    rarity, overlaps, labels = np.log(token_counts.sum() / (token_counts + 1)) ** 2, [], []
    for start in range(0, len(pairs), SEQUENCES_AT_ONCE):
        sequences = pairs.read(range(start, min(start + SEQUENCES_AT_ONCE, len(pairs))))
        assert sequences.pair_labels is not None
        labels += sequences.pair_labels.tolist()
        for ids, is_filled in zip(sequences.input_ids, sequences.document_ids, strict=True):
            text = ids[is_filled > 0][len(template.start) : -len(template.end) or None]
            cut = int(np.argmax(text == template.middle[0]))
            first, second = np.unique(text[:cut]), np.unique(text[cut + len(template.middle) :])
            shared = rarity[np.intersect1d(first, second, assume_unique=True)].sum()
            overlaps.append(shared / np.sqrt(rarity[first].sum() * rarity[second].sum() + 1e-9))
    overlap, is_false, hits = np.array(overlaps), np.array(labels, dtype=bool), 0
    for half in (0, 1):
        is_fitted = np.arange(len(overlap)) % 2 == half
        candidates = np.quantile(overlap, np.linspace(0, 1, 101))[:, None]
        is_right = (overlap <= candidates) == is_false
        hits += int(is_right[is_right[:, is_fitted].sum(1).argmax(), ~is_fitted].sum())
    return hits / len(overlap)
