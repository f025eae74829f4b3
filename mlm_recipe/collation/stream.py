"""The endless, shuffled sequence of rows that a run reads."""

from typing import Any, Protocol

import numpy as np

from mlm_recipe.collation.pairs import NoPairs, PairRows
from mlm_recipe.collation.randomness import Purpose, hashed, shuffled
from mlm_recipe.collation.rows import DocumentRows, Layout, Rows, joined_rows
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.messages import count, log

HELD_OUT_SEED = 2**32  # outside the range of run seeds
ORDER_BLOCK = 4096
MOST_ONE_SENTENCE_PAIRS = 0.25


class Stream(Protocol):
    tokens: int  # of text, in an epoch

    def __len__(self) -> int:
        """The rows in an epoch."""

    def reach(self, positions: range) -> None:
        """Announces a step's rows, before any of them is read. Steps come in order."""

    def read(self, positions: range) -> Rows: ...


class RowStream:
    """Position p is row number p of the run. Each epoch visits every row of the layout once."""

    def __init__(
        self,
        layout: Layout,
        seed: int,
        static_copies: int = 0,
        limit: int | None = None,
        with_words: bool = False,
    ) -> None:
        self.tokens, self.with_words = layout.tokens, with_words
        self.layout, self.seed, self.static_copies = layout, seed, static_copies
        self.size = min(len(layout), limit or len(layout))
        self._order: tuple[range, np.ndarray] = (range(0), np.zeros(0, dtype=np.int64))

    def __len__(self) -> int:
        return self.size

    def reach(self, positions: range) -> None:
        """Any row is as near as any other."""

    def read(self, positions: range) -> Rows:
        size = len(self.layout)
        index = self._row_numbers(positions)
        parts = [
            self._rows(
                index[max(0, epoch * size - positions.start) : (epoch + 1) * size - positions.start], epoch
            )
            for epoch in range(positions[0] // size, positions[-1] // size + 1)
        ]
        return joined_rows(parts)

    def _row_numbers(self, positions: range) -> np.ndarray:
        # Shuffling costs about as much for thousands of rows as for one, so it is done ahead.
        if positions[0] not in self._order[0] or positions[-1] not in self._order[0]:
            block = range(positions.start, positions.stop + ORDER_BLOCK)
            epochs, index = np.divmod(np.arange(block.start, block.stop), len(self.layout))
            self._order = block, shuffled(index, len(self.layout), hashed(Purpose.ORDER, self.seed, epochs))
        block, numbers = self._order
        return numbers[positions.start - block.start : positions.stop - block.start]

    def _rows(self, index: np.ndarray, epoch: int) -> Rows:
        copy = epoch % self.static_copies if self.static_copies else epoch
        draw = int(hashed(Purpose.ROW, self.seed, copy)[0] >> 1)
        rows = self.layout.rows(index, draw, self.with_words)
        rows.keys = hashed(draw, index)
        return rows


def training_layout(store: TokenStore, tokenizer: Any, recipe: Recipe, length: int) -> Layout:
    template = Template.of(tokenizer, pair=recipe.pair_task != "none")
    if recipe.pair_task == "none":
        return DocumentRows(store, template, length, recipe.packing)
    return PairRows(store, template, length, recipe.pair_task)


def training_stream(
    store: TokenStore, tokenizer: Any, recipe: Recipe, length: int | None = None
) -> RowStream:
    layout = training_layout(store, tokenizer, recipe, length or recipe.max_seq_length)
    if isinstance(layout, PairRows) and layout.length == recipe.max_seq_length:
        _warn_of_weak_pairs(layout)
    return RowStream(
        layout, recipe.order_seed, recipe.static_mask_copies, with_words=recipe.masking != "token"
    )


def _warn_of_weak_pairs(pairs: PairRows) -> None:
    if left_out := len(pairs.store.ids) - pairs.tokens:
        log.warning(
            f"{count(left_out, 'token')} cannot form a pair and will not be trained on, among them "
            f"{count(pairs.one_sentence_documents, 'document')} of one sentence."
        )
    if pairs.task == "sop" and (share := pairs.one_sentence_share) > MOST_ONE_SENTENCE_PAIRS:
        log.warning(
            f"{share:.0%} of the pairs are one sentence cut in two. Their order is easy to tell, so the "
            "pair accuracy will flatter the model. Raise max_seq_length to hold several sentences."
        )


def held_out_streams(
    store: TokenStore, tokenizer: Any, recipe: Recipe, can_pack: bool = True
) -> list[RowStream]:
    """Rows for the masked loss, which are the same whatever the task, then any pairs."""
    if not store.documents:
        return []
    layouts: list[Layout] = [
        DocumentRows(store, Template.of(tokenizer, pair=False), recipe.max_seq_length, can_pack)
    ]
    if recipe.pair_task != "none":
        try:
            layouts.append(
                PairRows(store, Template.of(tokenizer, pair=True), recipe.max_seq_length, recipe.pair_task)
            )
        except NoPairs:
            log.warning(
                "The held-out text has too few documents of two or more sentences, so there are no "
                "held-out pair scores. Hold out more with --validation_split_percentage or --eval_files."
            )
    return [RowStream(layout, HELD_OUT_SEED, limit=recipe.max_eval_samples) for layout in layouts]
