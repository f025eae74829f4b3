"""Tokenises split text to disk. A journal lets an interrupted build keep its finished files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mlm_recipe.corpus.splitting import CorpusSplit
from mlm_recipe.corpus.store import TokenStore, array_types
from mlm_recipe.corpus.tokenization.encoding import (
    BATCH_CHARACTERS,
    CHARACTERS_PER_TEXT,
    DocumentEncoder,
    segments,
)
from mlm_recipe.corpus.tokenization.workers import encode_batches
from mlm_recipe.files import read_json, write_json
from mlm_recipe.messages import count, log

SIDES = ("train", "held_out")  # by split
CHARACTERS_PER_WORKER = 8_000_000
JOURNAL_FILE = "journal.json"


def store_folder(corpus: Path, text: int, side: str) -> Path:
    return corpus / str(text) / side


@dataclass
class Pieces:
    """What is known of a batch's texts, each a document or a segment of a long one."""

    text: int
    splits: list[int] = field(default_factory=list)
    opens_document: list[bool] = field(default_factory=list)
    characters: int = 0
    parts_done: int | None = None  # set if the batch ends with a file


class CorpusWriter(ExitStack):
    def __init__(self, folder: Path, corpus_splits: Sequence[CorpusSplit], id_type: str) -> None:
        super().__init__()
        self.folder, self.corpus_splits, self.types = folder, corpus_splits, array_types(id_type)
        self.paths = {
            (text, split, name): store_folder(folder, text, side) / f"{name}.bin"
            for text in range(len(corpus_splits))
            for split, side in enumerate(SIDES)
            for name in self.types
        }
        self.journal = self._read_journal()
        self.files = {}
        for (key, path), size in zip(self.paths.items(), self.journal["sizes"], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.files[key] = self.enter_context(path.open("ab"))
            self.files[key].truncate(size)
            self.files[key].seek(size)
        # Each document's hash covers the one before, so the journal needs only the last.
        self.digest, self.is_in_document = hashlib.sha256(bytes.fromhex(self.journal["digest"])), False

    def _read_journal(self) -> dict[str, Any]:
        try:
            journal = read_json(self.folder / JOURNAL_FILE)
            if all(
                p.stat().st_size >= size
                for p, size in zip(self.paths.values(), journal["sizes"], strict=True)
            ):
                log.info(f"Keeping {count(journal['parts'], 'finished file')} of an interrupted build.")
                return journal
        except (OSError, ValueError, KeyError):
            pass
        return {"parts": 0, "characters": 0, "sizes": [0] * len(self.paths), "digest": ""}

    def write(self, encoder: DocumentEncoder, workers: int) -> str:
        """Returns the token digest."""
        total = sum(
            source.characters for corpus_split in self.corpus_splits for source in corpus_split.sources
        )
        workers = min(workers, total // CHARACTERS_PER_WORKER)
        done = self.journal["characters"]
        with tqdm(
            desc="Tokenising",
            total=total,
            initial=done,
            unit="char",
            unit_scale=True,
            disable=None,
            delay=2,
            leave=False,
        ) as bar:
            for pieces, batch in encode_batches(encoder, self._batches(), workers):
                self._add(pieces, batch)
                bar.update(pieces.characters)
                self.journal["characters"] += pieces.characters
                if pieces.parts_done is not None:
                    self._record(pieces.parts_done)
        self._close_document()
        for (text, split, name), file in self.files.items():
            if name.endswith("_starts"):
                file.write(np.array(self._tokens_in(text, split), self.types[name]).tobytes())
        return str(self.journal["digest"])

    def _batches(self) -> Iterator[tuple[Pieces, list[str], str | None]]:
        parts, unrecorded = 0, 0
        for number, source in [
            (n, source)
            for n, corpus_split in enumerate(self.corpus_splits)
            for source in corpus_split.sources
        ]:
            pieces, texts, language = Pieces(number), list[str](), source.source.recipe.language
            for part in range(source.source.parts):
                if (parts := parts + 1) <= self.journal["parts"]:
                    continue
                for document, split in source.read(part):
                    for place, segment in enumerate(segments(document)):
                        if pieces.characters + CHARACTERS_PER_TEXT * len(texts) >= BATCH_CHARACTERS:
                            yield pieces, texts, language
                            pieces, texts = Pieces(number), []
                        texts.append(segment)
                        pieces.splits.append(split)
                        pieces.opens_document.append(place == 0)
                        pieces.characters += len(segment)
                    unrecorded += len(document)
                if texts and (unrecorded >= BATCH_CHARACTERS / 2 or part == source.source.parts - 1):
                    pieces.parts_done, unrecorded = parts, 0
                    yield pieces, texts, language
                    pieces, texts = Pieces(number), []

    def _add(self, pieces: Pieces, batch: TokenStore) -> None:
        edges, sizes = batch.document_starts, np.diff(batch.document_starts)
        ids, opens_document = batch.ids.astype("<u4").data, np.zeros(len(batch.ids), dtype=bool)
        for start, end, is_new in zip(
            edges.tolist(), edges[1:].tolist(), pieces.opens_document, strict=False
        ):
            if is_new:
                self._close_document()
            if end > start:
                opens_document[start], self.is_in_document = not self.is_in_document, True
                self.digest.update(ids[start:end])
        opens_sentence = np.zeros(len(batch.ids), dtype=bool)
        opens_sentence[batch.sentence_starts[:-1]] = True
        firsts = edges[:-1][sizes > 0]
        opens_sentence[firsts] = opens_document[firsts]  # a segment's cut is no boundary
        splits = np.repeat(np.array(pieces.splits, dtype=np.uint8), sizes)
        for split in set(pieces.splits):
            is_mine, before = splits == split, self._tokens_in(pieces.text, split)
            arrays = {
                "ids": batch.ids[is_mine],
                "opens_word": batch.opens_word[is_mine],
                "sentence_starts": before + np.flatnonzero(opens_sentence[is_mine]),
                "document_starts": before + np.flatnonzero(opens_document[is_mine]),
            }
            for name, values in arrays.items():
                self.files[pieces.text, split, name].write(values.astype(self.types[name]).tobytes())

    def _tokens_in(self, text: int, split: int) -> int:
        return self.files[text, split, "opens_word"].tell()

    def _close_document(self) -> None:
        if self.is_in_document:
            self.journal["digest"], self.is_in_document = self.digest.hexdigest(), False
            self.digest = hashlib.sha256(self.digest.digest())

    def _record(self, parts: int) -> None:
        self._close_document()
        for file, size in zip(self.files.values(), self.journal["sizes"], strict=True):
            if file.tell() > size:
                file.flush()
                os.fsync(file.fileno())
        self.journal |= {"parts": parts, "sizes": [file.tell() for file in self.files.values()]}
        write_json(self.folder / JOURNAL_FILE, self.journal)
