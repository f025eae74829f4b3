"""Sequences of two segments, for next-sentence (NSP) and sentence-order (SOP) prediction.

A sequence is a chunk of one document, cut at a random sentence boundary. The label is drawn last and
changes no length under NSP; under SOP it swaps two lengths that are alike in distribution.
"""

import os
from collections.abc import Iterator

import numpy as np

from mlm_recipe.collation import donors
from mlm_recipe.collation.chunks import first_sentences, sentence_chunks
from mlm_recipe.collation.packing import Sequences, word_starts, write_tokens
from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.store import TokenStore, cached_file, cached_table, keep_newest, map_array
from mlm_recipe.messages import RecipeError, count

LONGEST_WORD = 8  # pieces that a cut inside a sentence moves back to reach a word's start
SAMPLED_CHUNKS, KEPT_DONOR_FILES = 10_000, 4


class NoPairs(RecipeError):
    """The text cannot give both kinds of pair."""


def lone_document() -> NoPairs:
    return NoPairs(
        "pair_task nsp draws false pairs from another document, and the text has only one document of two or "
        "more sentences. Add documents, split it with document_separator, or use pair_task sop."
    )


class PairSequences:
    def __init__(self, store: TokenStore, template: Template, length: int, task: str) -> None:
        self.store, self.template, self.length, self.task = store, template, length, task
        room = template.room(length)
        self.chunks = cached_table(store, f"pair_chunks_{room}", 3, lambda: sentence_chunks(store, room))
        self.tokens = int(self.ends.sum() - self.starts.sum())
        self._donors: dict[int, np.ndarray] = {}
        if not len(self):
            raise NoPairs(
                f"pair_task {task} needs documents of two or more sentences, and none of the "
                f"{count(store.documents, 'document')} has two. If they were cut too finely, set "
                "document_separator (file, blank_line or line); otherwise set pair_task to none."
            )
        if task == "nsp" and self.documents[0] == self.documents[-1]:
            raise lone_document()

    @property
    def starts(self) -> np.ndarray:
        return self.chunks.values[:, 0]

    @property
    def ends(self) -> np.ndarray:
        return self.chunks.values[:, 1]

    @property
    def documents(self) -> np.ndarray:
        return self.chunks.values[:, 2]

    @property
    def one_sentence_documents(self) -> int:
        return sum(int((np.diff(firsts) < 2).sum()) for _, firsts in first_sentences(self.store))

    @property
    def one_sentence_share(self) -> float:
        """Of the sequences, by an even sample."""
        _, is_between = self._cuts(np.arange(0, len(self), 1 + len(self) // SAMPLED_CHUNKS), 0)
        return float(1 - is_between.mean())

    def __len__(self) -> int:
        return len(self.starts)

    def sequences(
        self, index: np.ndarray, draw: int, with_words: bool = False, all_true: bool = False
    ) -> Sequences:
        start, end = self.starts[index], self.ends[index]
        cut, _ = self._cuts(index, draw)
        is_false = uniform(Purpose.PAIR_LABEL, draw, index) < (0.0 if all_true else 0.5)
        first, second = np.stack([start, cut - start]), np.stack([cut, end - cut])
        if self.task == "sop":
            first, second = np.where(is_false, second, first), np.where(is_false, first, second)
        else:
            donor_start, donor_size = self._donor_segments(draw)[index].T
            second = np.stack([np.where(is_false, donor_start, cut), np.minimum(donor_size, end - cut)])
        return self._assemble(self._trimmed(*first), self._trimmed(*second), is_false, index, with_words)

    def _trimmed(self, start: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Without closing line breaks. A document's last sentence has none, which would show its place."""
        while (
            is_break := np.isin(self.store.ids[start + size - 1], self.template.line_breaks) & (size > 1)
        ).any():
            size = size - is_break
        return np.stack([start, size])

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

    def _donor_segments(self, draw: int) -> np.ndarray:
        """For each chunk, the start and size of a second segment in another document."""

        def describe(index: np.ndarray) -> np.ndarray:
            cut, is_between = self._cuts(index, draw)
            size, order = self.ends[index] - cut, hashed(Purpose.PAIR_DONOR, draw, index)
            columns = (is_between * self.length + size, order, index, self.documents[index], cut, size)
            return np.stack([column.astype(np.uint64) for column in columns], axis=1)

        if draw not in self._donors:
            folder, name = self.store.folder, f"donors_{self.template.room(self.length)}_{draw}"
            scratch = folder if folder and os.access(folder, os.W_OK) else None

            def blocks() -> Iterator[np.ndarray]:
                return donors.donor_segments(len(self), describe, 2 * self.length, scratch)

            path = cached_file(self.store, name, blocks) if len(self) > donors.AT_ONCE else None
            table = map_array(path, "<i8").reshape(-1, 2) if path else np.concatenate([*blocks()])
            if path:
                keep_newest(path, "donors_*", KEPT_DONOR_FILES)
            # A batch can straddle two epochs, so the last draw stays too.
            self._donors = dict([*self._donors.items()][-1:]) | {draw: table}
        return self._donors[draw]

    def _assemble(
        self, first: np.ndarray, second: np.ndarray, is_false: np.ndarray, index: np.ndarray, with_words: bool
    ) -> Sequences:
        template, column = self.template, np.arange(self.length)
        (first_start, first_size), (second_start, second_size) = first[..., None], second[..., None]
        middle_at = len(template.start) + first_size
        second_at = middle_at + len(template.middle)
        end_at = second_at + second_size
        shift = np.where(column < second_at, first_start - len(template.start), second_start - second_at)
        is_filled = column < end_at + len(template.end)
        ids = np.where(
            is_filled, self.store.ids.take(column + shift, mode="clip").astype(np.int64), template.pad
        )
        sequence_at = np.arange(len(index)) * self.length
        write_tokens(ids.reshape(-1), sequence_at, template.start)
        write_tokens(ids.reshape(-1), sequence_at + middle_at[:, 0], template.middle)
        write_tokens(ids.reshape(-1), sequence_at + end_at[:, 0], template.end)
        segments = (is_filled & (column >= middle_at + template.middle_in_first)) * template.second_segment_id
        sequences = Sequences(
            ids, is_filled.astype(np.int64), column * is_filled, index, segments, is_false.astype(np.int64)
        )
        if with_words:
            sequences.opens_word = word_starts(self.store, column + shift, sequences)
        return sequences
