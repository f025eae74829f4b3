"""Sequences of intact tokens, and the two ways to fill them with single documents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mlm_recipe.collation.randomness import Purpose, below
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.store import TokenStore, cached_table

DOCUMENTS_AT_ONCE = 2**18
CROP_LENGTH, MOST_NEGATIVES = 96, 128
PAIR_LABEL_NAMES = ("next_sentence_label", "sentence_order_label")  # BERT and ALBERT each ignore the other's


@dataclass
class Sequences:
    """Arrays of shape (sequences, length), before any masking."""

    input_ids: np.ndarray
    document_ids: np.ndarray  # 0 on padding; tokens attend only within one id
    position_ids: np.ndarray  # from 0 in each document
    keys: np.ndarray  # one a sequence; all of the sequence's random draws follow from it
    token_type_ids: np.ndarray | None = None
    pair_labels: np.ndarray | None = None  # 0 true, 1 random or swapped
    # False on an end token if the sequence's edge cut the word before it.
    opens_word: np.ndarray | None = None
    is_allowed: np.ndarray | None = None  # where an example limits its own targets
    nearby_ids: np.ndarray | None = None  # a padded crop of the text around each sequence's first document

    def allowed(self, by_id: np.ndarray) -> np.ndarray:
        """Where a target may be, given which ids may be one."""
        is_open = by_id.take(self.input_ids)
        return is_open if self.is_allowed is None else is_open & self.is_allowed


def concatenated(parts: Sequence[Sequences], order: np.ndarray | slice = slice(None)) -> Sequences:
    if len(parts) == 1:
        return parts[0]
    names = [name for name, array in vars(parts[0]).items() if array is not None]
    arrays = {name: np.concatenate([getattr(part, name) for part in parts])[order] for name in names}
    return Sequences(**arrays)


class Layout(Protocol):
    """How one epoch of a corpus is cut into sequences."""

    tokens: int  # of text, in an epoch

    def __len__(self) -> int: ...

    def sequences(self, index: np.ndarray, draw: int, with_words: bool = False) -> Sequences:
        """Sequences by number. Equal `draw`s make equal random choices."""


class DocumentSequences:
    """Every token once. Each piece of a document stands between its own start and end tokens.

    Documents lie in one long token stream that is cut into sequences. When packing, they are just far enough
    apart for an end and a start token; otherwise each begins a new sequence.
    """

    def __init__(
        self,
        store: TokenStore,
        template: Template,
        length: int,
        packing: bool,
        start_at_sentences: bool = False,
        with_crops: bool = False,
    ) -> None:
        self.store, self.template, self.length = store, template, length
        self.start_at_sentences, self.with_crops = start_at_sentences, with_crops
        self.room = template.room(length)
        self.tokens = len(store.ids)
        name = f"tape_packed_{template.overhead}" if packing else f"tape_padded_{self.room}"
        self._starts = cached_table(store, f"{name}_starts", 1, lambda: (s for s, _ in self._places(packing)))
        self._ends = cached_table(store, f"{name}_ends", 1, lambda: (e for _, e in self._places(packing)))
        self.spans: np.ndarray | None = None
        self.size = -(-int(self.stream_ends[-1]) // self.room)
        if packing and self.room <= template.overhead:  # so short that a span can hold just a gap
            spans = np.arange(self.size)
            self.spans = spans[self._documents_in(spans)[1] > 0]
            self.size = len(self.spans)

    def __len__(self) -> int:
        return self.size

    def _places(self, packing: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        used = 0
        for first in range(0, self.store.documents, DOCUMENTS_AT_ONCE):
            sizes = np.diff(self.store.document_starts[first : first + DOCUMENTS_AT_ONCE + 1])
            taken = sizes + self.template.overhead if packing else -(-sizes // self.room) * self.room
            starts, used = used + np.cumsum(taken) - taken, used + int(taken.sum())
            yield starts, starts + sizes

    @property
    def stream_starts(self) -> np.ndarray:
        return self._starts.values[:, 0]

    @property
    def stream_ends(self) -> np.ndarray:
        return self._ends.values[:, 0]

    def _documents_in(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first document on each span of the stream, and how many there are."""
        first = np.searchsorted(self.stream_ends, spans * self.room, side="right")
        return first, np.searchsorted(self.stream_starts, (spans + 1) * self.room) - first

    def sequences(self, index: np.ndarray, draw: int, with_words: bool = False) -> Sequences:
        template, shape = self.template, (len(index), self.length)
        spans = index if self.spans is None else self.spans[index]
        first, pieces = self._documents_in(spans)

        # From here on, one entry a piece.
        sequence = np.repeat(np.arange(len(index)), pieces)
        first_piece = (np.cumsum(pieces) - pieces)[sequence]
        number = np.arange(len(sequence)) - first_piece
        document = first[sequence] + number
        low = np.maximum(self.stream_starts[document], spans[sequence] * self.room)
        size = np.minimum(self.stream_ends[document], (spans[sequence] + 1) * self.room) - low
        source = self.store.document_starts[document] + low - self.stream_starts[document]
        at = sequence * self.length + low - low[first_piece]

        # And from here on, one a token. Padding counts as the tail of a sequence's last piece.
        extent = np.diff(at, append=shape[0] * shape[1])
        positions = np.arange(shape[0] * shape[1])
        positions -= np.repeat(at, extent)
        sources = np.repeat(source - len(template.start), extent)
        sources += positions
        ids = self.store.ids.take(sources, mode="clip").astype(np.int64)
        _write_tokens(ids, at, template.start)
        _write_tokens(ids, at + len(template.start) + size, template.end)
        documents = np.repeat(number + 1, extent)
        spare = extent - size - template.overhead
        padding = np.arange(spare.sum()) + np.repeat(at + extent - np.cumsum(spare), spare)
        ids[padding], documents[padding], positions[padding] = template.pad, 0, 0
        sequences = Sequences(ids.reshape(shape), documents.reshape(shape), positions.reshape(shape), index)
        if with_words:
            sequences.opens_word = word_starts(self.store, sources.reshape(shape), sequences)
        is_first = number == 0
        if self.with_crops:
            sequences.nearby_ids = self._crops(first, source[is_first], size[is_first], draw)
        if self.start_at_sentences:
            self._turn_to_a_sentence(sequences, source[is_first], size[is_first])
        return sequences

    def _crops(self, document: np.ndarray, source: np.ndarray, size: np.ndarray, draw: int) -> np.ndarray:
        """Each from the piece's own document, anywhere from just before the piece to just after it."""
        low, high = self.store.document_starts[document], self.store.document_starts[document + 1]
        start = source - CROP_LENGTH + below(size + CROP_LENGTH + 1, Purpose.CROP, draw, source)
        at = np.maximum(np.minimum(start, high - CROP_LENGTH), low)[:, None] + np.arange(CROP_LENGTH)
        ids = self.store.ids.take(at, mode="clip").astype(np.int64)
        return np.where(at < high[:, None], ids, self.template.pad)

    def _turn_to_a_sentence(self, sequences: Sequences, source: np.ndarray, size: np.ndarray) -> None:
        """A first piece that opens with the end of a sentence hands it to a piece of its own, just after it.

        That piece has no start token, so a start token comes to mean that a sentence begins.
        """
        edges, start, column = self.store.sentence_starts, len(self.template.start), np.arange(self.length)
        moved = edges[np.searchsorted(edges, source)] - source
        is_inside = (moved < size) & self.store.opens_word.take(source + moved, mode="clip")
        moved, span = (moved * is_inside)[:, None], size[:, None] + len(self.template.end)
        is_turned = (column >= start) & (column < start + span)
        order = np.where(is_turned, start + (column - start + moved) % span, column)
        sequences.input_ids = np.take_along_axis(sequences.input_ids, order, 1)
        if sequences.opens_word is not None:
            sequences.opens_word = np.take_along_axis(sequences.opens_word, order, 1)
        is_moved = is_turned & (column >= start + span - moved)
        documents = sequences.document_ids
        documents += (is_moved | (documents > 1)) & (moved > 0)


def word_starts(store: TokenStore, sources: np.ndarray, sequences: Sequences) -> np.ndarray:
    """`sources` runs on past each piece, so an end token gets the flag of the token that it displaced."""
    opens = store.opens_word.take(sources, mode="clip")
    opens |= sequences.position_ids == 0
    opens |= sources >= len(store.ids)
    return opens


def _write_tokens(flat_ids: np.ndarray, at: np.ndarray, tokens: list[int]) -> None:
    flat_ids[at[:, None] + np.arange(len(tokens))] = tokens
