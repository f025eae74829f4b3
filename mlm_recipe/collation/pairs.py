"""Sequences of two segments, for the pair tasks.

A sequence is a chunk of one document, which is a run of whole sentences. It is cut at a random sentence
boundary, and its label is drawn last.
"""

import bisect
import itertools
from array import array
from collections.abc import Iterator

import numpy as np

from mlm_recipe.collation.packing import Sequences, word_starts
from mlm_recipe.collation.randomness import Purpose, below, uniform
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.store import TokenStore, cached_table
from mlm_recipe.messages import RecipeError, count, log

LONGEST_WORD = 8  # pieces that a cut inside a sentence moves back to reach a word's start
DOCUMENTS_AT_ONCE = 1024


class NoPairs(RecipeError):
    """The text cannot give both kinds of pair."""


class PairSequences:
    """`task` names it in messages."""

    task: str

    def __init__(self, store: TokenStore, template: Template, length: int) -> None:
        self.store, self.template, self.length = store, template, length
        room = template.room(length)
        self.chunks = cached_table(store, f"pair_chunks_{room}", 3, lambda: sentence_chunks(store, room))
        self.tokens = int(self.ends.sum() - self.starts.sum())
        if not len(self):
            raise NoPairs(
                f"pair_task {self.task} needs documents of two or more sentences, and none of the "
                f"{count(store.documents, 'document')} has two. If they were cut too finely, set "
                "document_separator (file, blank_line or line); otherwise set pair_task to none."
            )

    @property
    def starts(self) -> np.ndarray:
        return self.chunks.values[:, 0]

    @property
    def ends(self) -> np.ndarray:
        return self.chunks.values[:, 1]

    @property
    def documents(self) -> np.ndarray:
        return self.chunks.values[:, 2]

    def warn_of_weak_pairs(self) -> None:
        if left_out := len(self.store.ids) - self.tokens:
            short = sum(int((np.diff(firsts) < 2).sum()) for _, firsts in first_sentences(self.store))
            log.warning(
                f"{count(left_out, 'token')} cannot form a pair and will not be trained on, among them "
                f"{count(short, 'document')} of one sentence."
            )

    def __len__(self) -> int:
        return len(self.starts)

    def sequences(
        self, index: np.ndarray, draw: int, with_words: bool = False, all_true: bool = False
    ) -> Sequences:
        start, end = self.starts[index], self.ends[index]
        cut, _ = self._cuts(index, draw)
        is_false = uniform(Purpose.PAIR_LABEL, draw, index) < (0.0 if all_true else 0.5)
        first, second = np.stack([start, cut - start]), np.stack([cut, end - cut])
        first, second = self._segments(first, second, is_false, index, draw)
        (first_start, first_size), (second_start, second_size) = self._trimmed(*first), self._trimmed(*second)
        places = self.template.text_places(first_size, self.length)
        is_first = np.arange(self.length) < len(self.template.start) + first_size + len(self.template.middle)
        sources = places + np.where(is_first, first_start, second_start - first_size)
        ids = self.store.ids.take(sources, mode="clip").astype(np.int64)
        framed = self.template.framed(ids, first_size, first_size + second_size)
        sequences = Sequences(**framed, keys=index, pair_labels=is_false.astype(np.int64))
        if with_words:
            sequences.opens_word = word_starts(self.store, sources, sequences)
        return sequences

    def _segments(
        self, first: np.ndarray, second: np.ndarray, is_false: np.ndarray, index: np.ndarray, draw: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the true segments, as (starts, sizes), those that the model sees."""
        raise NotImplementedError

    def _trimmed(self, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Without closing line breaks. A document's last sentence has none, which would show its place."""
        while (
            is_break := np.isin(self.store.ids[start + size - 1], self.template.line_breaks) & (size > 1)
        ).any():
            size = size - is_break
        return np.stack([start, size])[..., None]

    def _cuts(self, index: np.ndarray, draw: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each chunk is cut, and whether that is between sentences."""
        start, end, edges = self.starts[index], self.ends[index], self.store.sentence_starts
        first_edge = np.searchsorted(edges, start, side="right")
        choices = np.searchsorted(edges, end) - first_edge
        between_sentences = edges[first_edge + below(choices, Purpose.PAIR_CUT, draw, index)]
        inside = start + 1 + below(end - start - 1, Purpose.PAIR_CUT, draw, index)
        for _ in range(LONGEST_WORD):
            inside -= ~self.store.opens_word[inside] & (inside > start + 1)
        return np.where(choices > 0, between_sentences, inside), choices > 0


def sentence_chunks(store: TokenStore, room: int) -> Iterator[np.ndarray]:
    """Blocks of (start, end, document), in corpus order, for the chunks that can be cut into a pair."""
    turns = 0
    for first, sentence_of in first_sentences(store):
        documents = np.flatnonzero(np.diff(sentence_of) >= 2)
        chunks, turns = _chunks(store, sentence_of, documents, room, turns), turns + len(documents)
        chunks[:, 2] += first
        yield chunks[chunks[:, 1] - chunks[:, 0] >= 2]


def first_sentences(store: TokenStore) -> Iterator[tuple[int, np.ndarray]]:
    """For each block of documents: its first one, and the sentences at which they start and the last ends."""
    for first in range(0, max(1, store.documents), DOCUMENTS_AT_ONCE):
        starts = store.document_starts[first : first + DOCUMENTS_AT_ONCE + 1]
        yield first, np.searchsorted(store.sentence_starts, starts)


def _chunks(
    store: TokenStore, sentence_of: np.ndarray, documents: np.ndarray, room: int, turns: int
) -> np.ndarray:
    found = array("q")
    for turn, document in enumerate(documents.tolist(), start=turns):
        edges = store.sentence_starts[sentence_of[document] : sentence_of[document + 1] + 1].tolist()
        for start, end in _runs(edges, room, from_front=turn % 2 == 0):
            parts = -(-(end - start) // room)  # more than one only for a sentence longer than a sequence
            cuts = [start + (end - start) * part // parts for part in range(parts + 1)]
            for low, high in itertools.pairwise(cuts):
                found.extend((low, high, document))
    chunks = np.array(found, dtype=np.int64).reshape(-1, 3)
    return chunks[np.argsort(chunks[:, 0])]


def _runs(edges: list[int], room: int, from_front: bool) -> Iterator[tuple[int, int]]:
    """Takes the longest run that fits from the front and from the back in turn.

    The sentence that opens a run is the one that did not fit in the last, so it tends to be long.
    Taken from one side only, first segments would be longer than second ones, and length would tell
    a swapped pair from a true one.
    """
    low, high = 0, len(edges) - 1
    while low < high:
        if from_front:
            taken = bisect.bisect_right(edges, edges[low] + room, low, high + 1) - 1 - low
        else:
            taken = high - bisect.bisect_left(edges, edges[high] - room, low, high + 1)
        if taken > 2 and taken == high - low - 1:
            taken -= 1  # leave two sentences, not one
        taken = max(taken, 1)
        if from_front:
            yield edges[low], edges[low + taken]
            low += taken
        else:
            yield edges[high - taken], edges[high]
            high -= taken
        from_front = not from_front
