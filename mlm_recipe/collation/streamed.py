"""Sequences from a source that is too large to prepare."""

import bisect
from typing import Any, NamedTuple

from mlm_recipe.collation.packing import Sequences, concatenated
from mlm_recipe.collation.pairs import NoPairs
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.sampler import ShuffledStream, Stream, training_layout
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.boundaries.words import MaskingUnits
from mlm_recipe.corpus.stream import BlockReader, Cursor
from mlm_recipe.messages import RecipeError

UNKNOWN_SIZE = 10**13  # tokens


class Block(NamedTuple):
    first: int  # its first sequence's position in the stream
    cursor: Cursor
    sequences: ShuffledStream


class StreamedText:
    """The blocks that the current step reads. Sequences are shuffled within a block.

    Every process opens the same blocks at the same step, so one small state resumes them all.
    """

    def __init__(self, reader: BlockReader, units: MaskingUnits, tokenizer: Any, recipe: Recipe) -> None:
        self.reader, self.units, self.tokenizer, self.recipe = reader, units, tokenizer, recipe
        self.blocks: list[Block] = []
        self.length, self.cursor = 0, Cursor()
        self.fruitful_epoch = 0  # the last that gave a block

    def advance(self, length: int, positions: range) -> None:
        if length != self.length:  # a new phase goes on with the next block
            self.blocks, self.length = [], length
        while positions and (end := self._end(positions.start)) < positions.stop:
            if self.cursor.epoch > self.fruitful_epoch + 2:
                raise RecipeError(
                    f"{self.reader.source.name} no longer gives any sequence. Restore its text."
                )
            self._open_next(end)
        while len(self.blocks) > 1 and self.blocks[1].first <= positions.start:
            del self.blocks[0]

    def _end(self, otherwise: int) -> int:
        return self.blocks[-1].first + len(self.blocks[-1].sequences) if self.blocks else otherwise

    def _open_next(self, first: int) -> None:
        cursor = self.cursor
        store, self.cursor = self.reader.read(cursor)
        if not store.documents:
            return
        try:
            layout = training_layout(self.units.mark(store), self.tokenizer, self.recipe, self.length)
        except NoPairs:  # an epoch's last few documents; the sample has shown that the source has pairs
            return
        self.fruitful_epoch = cursor.epoch
        seed = int(hashed(Purpose.BLOCK, self.reader.seed, cursor.block)[0] >> 1)
        sequences = ShuffledStream(layout, seed, with_words=self.recipe.masking != "token")
        self.blocks.append(Block(first, cursor, sequences))

    def read(self, positions: range) -> Sequences:
        start = bisect.bisect_right(self.blocks, positions.start, key=lambda block: block.first) - 1
        parts = []
        for first, _, sequences in self.blocks[start:]:
            if own := range(max(0, positions.start - first), min(len(sequences), positions.stop - first)):
                parts.append(sequences.read(own))
        return concatenated(parts)

    def state(self) -> list[Any]:
        if not self.blocks:
            return [0, 0, self.cursor]
        return [self.length, self.blocks[-1].first, self.blocks[-1].cursor]

    def restore(self, state: list[Any]) -> None:
        self.length, first, self.cursor, self.blocks = state[0], state[1], Cursor(*state[2]), []
        self.fruitful_epoch = self.cursor.epoch
        if self.length:
            self._open_next(first)


class StreamedSequences:
    """A `Stream` of one length. Unless the sample was all of the source, an epoch's size is not known."""

    def __init__(self, text: StreamedText, length: int, sample: Stream, is_sample: bool) -> None:
        self.text, self.length = text, length
        scale = UNKNOWN_SIZE // sample.tokens if is_sample else 1
        self.tokens, self.size = scale * sample.tokens, scale * len(sample)

    def __len__(self) -> int:
        return self.size

    def advance(self, positions: range) -> None:
        self.text.advance(self.length, positions)

    def read(self, positions: range) -> Sequences:
        return self.text.read(positions)
