"""Held-out batches, whose masks follow from the sequences' places alone."""

from typing import Any, Protocol

import numpy as np

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.collation.masking import Batch
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.sampler import HELD_OUT_SEED, ShuffledStream
from mlm_recipe.corpus.tokenization.vocabulary import Spelling

JOINERS = ("'", "’", "-")


class FixedBatches(Protocol):
    def __len__(self) -> int: ...

    def batch(self, positions: range) -> Batch: ...


class FixedExamples:
    """A user's held-out data set."""

    def __init__(self, dataset: Any, collator: PretrainingCollator) -> None:
        self.dataset, self.collator = dataset, collator.held_out()

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, positions: range) -> Batch:
        keys = hashed(Purpose.SEQUENCE, HELD_OUT_SEED, np.asarray(positions))
        return self.collator.collate([self.dataset[at] for at in positions], keys)


class MaskedSequences:
    def __init__(self, stream: ShuffledStream, collator: PretrainingCollator) -> None:
        self.stream, self.collator = stream, collator.held_out()

    def __len__(self) -> int:
        return len(self.stream)

    def batch(self, positions: range) -> Batch:
        return self.collator(self.stream.read(positions))


class ShuffledWords(MaskedSequences):
    """A control: the same targets, with the words of each document in a random order.

    Finishing a word from its own pieces already beats the unigram baseline. A model that scores no worse here
    has learned nothing else.
    """

    def __init__(self, stream: ShuffledStream, collator: PretrainingCollator) -> None:
        with_words = ShuffledStream(stream.layout, stream.seed, limit=len(stream), with_words=True)
        super().__init__(with_words, collator)
        self.spelling = Spelling.of(collator.tokenizer)
        texts = [piece.decode(errors="ignore").strip() for piece in self.spelling.pieces]
        self.joins = np.array([text in JOINERS for text in texts])

    def batch(self, positions: range) -> Batch:
        sequences, spelling = self.stream.read(positions), self.spelling
        ids, batch = sequences.input_ids, self.collator(sequences)
        # Punctuation stays with the word before it.
        is_joined = self.joins[np.roll(ids, 1, axis=1)]
        opens = spelling.has_letter_or_digit[ids] & sequences.opens_word & ~is_joined
        sequence, column = np.nonzero(~spelling.is_special[ids])
        ranks = hashed(Purpose.WORD_ORDER, sequences.keys[sequence], opens.cumsum(1)[sequence, column])
        order = np.lexsort((column, ranks, sequences.document_ids[sequence, column], sequence))
        for name in batch.keys() & {"input_ids", "labels", "sample_draws"}:
            batch[name][sequence, column] = batch[name][sequence[order], column[order]]
        return batch
