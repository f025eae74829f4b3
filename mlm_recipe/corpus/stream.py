"""Reads and tokenises a source a block at a time, from any place that it has reached before."""

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from mlm_recipe.corpus.prepared import Corpus, Text
from mlm_recipe.corpus.shards import text_hash
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.encoder import CHARACTERS_PER_TEXT, DocumentEncoder, in_batches, segments
from mlm_recipe.corpus.workers import Processes
from mlm_recipe.messages import RecipeError

BLOCK_CHARACTERS = 16_000_000


class Cursor(NamedTuple):
    block: int = 0
    epoch: int = 0
    part: int = 0  # in the epoch's order
    segment: int = 0  # of that part


class BlockReader:
    """Each epoch takes the source's parts in a new order. The next block is read while this one is used.

    Every process reads a block, and tokenises only its own share of it.
    """

    def __init__(self, text: Text, corpus: Corpus, seed: int, group: Processes) -> None:
        assert text.source is not None
        self.source, self.seed, self.group = text.source, seed, group
        self.source.stretch = text.stats["stretch"]
        self.encoder = DocumentEncoder(corpus.tokenizer)
        self.held_out = set(corpus.held_out_hashes().tolist())
        self._file_sizes = self.source.file_sizes()
        self._thread = ThreadPoolExecutor(1)
        self._ahead: tuple[Cursor, Future[tuple[TokenStore, Cursor]]] | None = None
        self._open: tuple[Cursor, Iterator[tuple[int, int, str]]] | None = None

    def read(self, cursor: Cursor) -> tuple[TokenStore, Cursor]:
        """The block there, and where the next one starts. Every process calls this at the same step."""
        if self._ahead is None or self._ahead[0] != cursor:
            self._ahead = cursor, self._thread.submit(self._read, cursor)
        share, after = self.group.each(self._ahead[1].result)
        self._ahead = after, self._thread.submit(self._read, after)
        return TokenStore.joined(self.group.gather(share)), after

    def _segments(self, cursor: Cursor) -> Iterator[tuple[int, int, str]]:
        """To the epoch's end. A very long document counts as several."""
        parts = self.source.parts
        order = random.Random(f"{self.seed} {cursor.epoch}").sample(range(parts), parts)
        for part in range(cursor.part, parts):
            texts = (text for text in self.source.read(order[part]) if text_hash(text) not in self.held_out)
            numbered = enumerate(itertools.chain.from_iterable(map(segments, texts)))
            for number, text in itertools.islice(numbered, cursor.segment * (part == cursor.part), None):
                yield part, number, text

    def _read(self, cursor: Cursor) -> tuple[TokenStore, Cursor]:
        reading = self._open[1] if self._open and self._open[0] == cursor else self._segments(cursor)
        texts: list[str] = []
        size, after = 0, Cursor(cursor.block + 1, cursor.epoch + 1)
        self._open = None
        for part, number, text in reading:
            texts.append(text)
            if (size := size + len(text) + CHARACTERS_PER_TEXT) >= BLOCK_CHARACTERS:
                after = Cursor(cursor.block + 1, cursor.epoch, part, number + 1)
                self._open = after, reading
                break
        is_whole_epoch = cursor[2:] == (0, 0) and after.epoch > cursor.epoch
        if self.source.file_sizes() != self._file_sizes or (is_whole_epoch and not texts):
            raise RecipeError(
                f"{self.source.name} has changed while it was being streamed. Restore it, and run the same "
                "command."
            )
        rank, processes, language = self.group.rank, self.group.size, self.source.recipe.language
        batches = in_batches(texts[len(texts) * rank // processes : len(texts) * (rank + 1) // processes])
        return TokenStore.joined([self.encoder.encode(each, language) for each in batches]), after
