"""Tokenised documents as four flat arrays, on disk and memory-mapped."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np


class Document(NamedTuple):
    ids: np.ndarray
    opens_word: np.ndarray
    sentence_starts: np.ndarray


class Stretch(NamedTuple):
    """Consecutive tokens of a store, with two flags for each."""

    ids: np.ndarray
    opens_word: np.ndarray
    opens_sentence: np.ndarray


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Both `starts` arrays are positions in `ids`, and end with `len(ids)`."""

    ids: np.ndarray
    opens_word: np.ndarray
    sentence_starts: np.ndarray
    document_starts: np.ndarray
    folder: Path | None = None
    words_name: str = "opens_word"  # the file that `opens_word` is from

    @property
    def documents(self) -> int:
        return len(self.document_starts) - 1

    @classmethod
    def open(cls, folder: Path, id_type: str, words_name: str = "opens_word") -> Self:
        arrays = {
            name: _map(folder / f"{words_name if name == 'opens_word' else name}.bin", kind)
            for name, kind in _array_types(id_type).items()
        }
        store = cls(**arrays, folder=folder, words_name=words_name)
        ends = [len(store.opens_word), *store.sentence_starts[-1:], *store.document_starts[-1:]]
        if ends != [len(store.ids)] * 3:
            raise ValueError(f"the arrays in {folder} disagree in length")
        return store

    @classmethod
    def in_memory(cls, documents: Sequence[Document]) -> Self:
        starts = np.cumsum([0, *(len(document.ids) for document in documents)])
        sentences = [d.sentence_starts + start for d, start in zip(documents, starts, strict=False)]
        return cls(
            np.concatenate([document.ids for document in documents]),
            np.concatenate([document.opens_word for document in documents]),
            np.concatenate([*sentences, starts[-1:]]),
            starts,
        )

    def stretches(self, size: int, most_tokens: int | None = None) -> Iterator[Stretch]:
        """All tokens or an even sample, at most `size` at once, cut between sentences where there are any."""
        start, total, edges = 0, len(self.ids), self.sentence_starts
        skipped = max(0, size * total // (most_tokens or total or 1) - size)
        while start < total:
            inside = edges[np.searchsorted(edges, start) : np.searchsorted(edges, start + size, side="right")]
            end = int(inside[-1]) if len(inside) and inside[-1] > start else start + size
            opens_sentence = np.zeros(end - start, dtype=bool)
            opens_sentence[inside[inside < end] - start] = True
            yield Stretch(self.ids[start:end], self.opens_word[start:end], opens_sentence)
            start = end + skipped

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A loader worker maps the files again rather than receiving a copy of the corpus.
        if self.folder is None:
            return super().__reduce_ex__(protocol)
        return type(self).open, (self.folder, self.ids.dtype.str, self.words_name)


class StoreWriter(ExitStack):
    """Appends documents to a store on disk, in constant memory."""

    def __init__(self, folder: Path, id_type: str) -> None:
        super().__init__()
        folder.mkdir()
        self.types = _array_types(id_type)
        self.files = {name: self.enter_context((folder / f"{name}.bin").open("wb")) for name in self.types}
        self.tokens = 0
        self._append(sentence_starts=[0], document_starts=[0])

    def add(self, document: Document) -> None:
        end = self.tokens + len(document.ids)
        self._append(
            ids=document.ids,
            opens_word=document.opens_word,
            sentence_starts=np.append(document.sentence_starts[1:] + self.tokens, end),
            document_starts=[end],
        )
        self.tokens = end

    def _append(self, **arrays: Any) -> None:
        for name, values in arrays.items():
            self.files[name].write(np.asarray(values, dtype=self.types[name]).tobytes())


def _array_types(id_type: str) -> dict[str, str]:
    return {"ids": id_type, "opens_word": "?", "sentence_starts": "<i8", "document_starts": "<i8"}


def _map(path: Path, kind: str) -> np.ndarray:
    if path.stat().st_size == 0:
        return np.zeros(0, dtype=kind)
    return np.asarray(np.memmap(path, dtype=kind, mode="r"))
