"""A control for held-out rows: the same targets, with the words of each document in a random order.

Finishing a word from its own pieces already beats token frequencies. A model that scores no worse here has
learned nothing else.
"""

from typing import Any

import numpy as np

from mlm_recipe.collation.masking import Batch, Masker
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.stream import RowStream
from mlm_recipe.corpus.spelling import Spelling

JOINERS = ("'", "’", "-")


class ShuffledWords:
    def __init__(self, stream: RowStream, tokenizer: Any) -> None:
        self.stream = RowStream(stream.layout, stream.seed, limit=len(stream), with_words=True)
        self.spelling = Spelling(tokenizer)
        self.joins = np.array(
            [piece.decode(errors="ignore").strip() in JOINERS for piece in self.spelling.pieces]
        )

    def __len__(self) -> int:
        return len(self.stream)

    def batch(self, masker: Masker, positions: range) -> Batch:
        rows, spelling = self.stream.read(positions), self.spelling
        ids, batch = rows.input_ids, masker.batch(rows)
        # Punctuation stays with the word before it.
        opens = spelling.has_letter_or_digit[ids] & rows.opens_word & ~self.joins[np.roll(ids, 1, axis=1)]
        row, column = np.nonzero(~spelling.is_special[ids])
        lots = hashed(Purpose.WORD_ORDER, rows.keys[row], opens.cumsum(1)[row, column])
        order = np.lexsort((column, lots, rows.document_ids[row, column], row))
        for name in batch.keys() & {"input_ids", "labels", "sample_draws"}:
            batch[name][row, column] = batch[name][row[order], column[order]]
        return batch
