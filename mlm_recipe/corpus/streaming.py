"""Reads and tokenises a source a block at a time, from any place that it has reached before."""

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from mlm_recipe.corpus.readers.sources import Source
from mlm_recipe.corpus.splitting import text_hash
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.encoding import (
    BATCH_CHARACTERS,
    CHARACTERS_PER_TEXT,
    DocumentEncoder,
    segments,
)

BLOCK_CHARACTERS = 16_000_000


class Cursor(NamedTuple):
    block: int = 0
    epoch: int = 0
    part: int = 0  # in the epoch's order
    segment: int = 0  # of that part


class BlockReader:
    """Each epoch takes the source's parts in a new order. The next block is read while this one is used."""

    def __init__(self, source: Source, tokenizer: Any, held_out_hashes: np.ndarray, seed: int) -> None:
        self.source, self.seed, self.encoder = source, seed, DocumentEncoder(tokenizer)
        self.held_out = set(held_out_hashes.tolist())
        self._thread = ThreadPoolExecutor(1)
        self._ahead: tuple[Cursor, Future[tuple[TokenStore, Cursor]]] | None = None
        self._open: tuple[Cursor, Iterator[tuple[int, int, str]]] | None = None

    def read(self, cursor: Cursor) -> tuple[TokenStore, Cursor]:
        """The block there, and where the next one starts."""
        if self._ahead is None or self._ahead[0] != cursor:
            self._ahead = cursor, self._thread.submit(self._read, cursor)
        store, after = self._ahead[1].result()
        self._ahead = after, self._thread.submit(self._read, after)
        return store, after

    def _segments(self, cursor: Cursor) -> Iterator[tuple[int, int, str]]:
        """To the epoch's end. A very long document counts as several."""
        order = random.Random(f"{self.seed} {cursor.epoch}").sample(
            range(self.source.parts), self.source.parts
        )
        for part in range(cursor.part, len(order)):
            texts = (text for text in self.source.read(order[part]) if text_hash(text) not in self.held_out)
            numbered = enumerate(itertools.chain.from_iterable(map(segments, texts)))
            for number, text in itertools.islice(numbered, cursor.segment * (part == cursor.part), None):
                yield part, number, text

    def _read(self, cursor: Cursor) -> tuple[TokenStore, Cursor]:
        reading = self._open[1] if self._open and self._open[0] == cursor else self._segments(cursor)
        batches: list[list[str]] = []
        size, after = 0, Cursor(cursor.block + 1, cursor.epoch + 1)
        self._open = None
        for part, number, text in reading:
            if size >= len(batches) * BATCH_CHARACTERS:
                batches.append([])
            batches[-1].append(text)
            if (size := size + len(text) + CHARACTERS_PER_TEXT) >= BLOCK_CHARACTERS:
                after = Cursor(cursor.block + 1, cursor.epoch, part, number + 1)
                self._open = after, reading
                break
        language = self.source.recipe.language
        return TokenStore.joined([self.encoder.encode(texts, language) for texts in batches]), after
