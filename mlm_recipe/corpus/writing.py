"""Tokenises shards, each on its own, and joins their tokens into a corpus's stores."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mlm_recipe.corpus.shards import Shard
from mlm_recipe.corpus.splitting import SKIPPED
from mlm_recipe.corpus.store import array_types
from mlm_recipe.corpus.tokenization.encoding import DocumentEncoder, in_batches, segments
from mlm_recipe.files import read_json, write_json

SIDES = ("train", "held_out")  # by split


def store_folder(corpus: Path, text: int, side: str) -> Path:
    return corpus / str(text) / side


@dataclass(frozen=True)
class ShardEncoder:
    """A job is a shard, whose splits have been saved, and its language."""

    encoder: DocumentEncoder
    id_type: str

    def __call__(self, job: tuple[Shard, str | None]) -> None:
        shard, language = job
        documents, splits = shard.documents(), shard.arrays("splits")["splits"]
        kept = np.flatnonzero(splits != SKIPPED).tolist()
        cut = [(number, piece) for number in kept for piece in segments(documents[number])]
        ids, opens_word, opens_sentence, sizes = (
            [np.zeros(0, self.id_type)],
            [np.zeros(0, bool)],
            [np.zeros(0, bool)],
            [],
        )
        for texts in in_batches([piece for _, piece in cut]):
            batch = self.encoder.encode(texts, language)
            opens = np.zeros(len(batch.ids) + 1, dtype=bool)
            opens[batch.sentence_starts] = True
            opens[batch.document_starts] = False  # a segment's cut is no boundary
            ids.append(batch.ids.astype(self.id_type))
            opens_word.append(batch.opens_word)
            opens_sentence.append(opens[:-1])
            sizes += np.diff(batch.document_starts).tolist()
        owners = np.array([number for number, _ in cut], dtype=np.int64)
        arrays = {"ids": ids, "opens_word": opens_word, "opens_sentence": opens_sentence}
        lengths = np.bincount(owners, sizes, len(documents)).astype(np.int64)
        shard.save_arrays(
            "tokens", {name: np.concatenate(parts) for name, parts in arrays.items()} | {"lengths": lengths}
        )
        shard.file("text").unlink()


class StoreWriter(ExitStack):
    """A journal lets an interrupted one go on. Each shard's tokens are dropped once they are in the
    stores."""

    def __init__(self, folder: Path, journal: Path, texts: int, id_type: str) -> None:
        super().__init__()
        self.journal_file, self.types = journal, array_types(id_type)
        paths = {
            (text, split, name): store_folder(folder, text, side) / f"{name}.bin"
            for text in range(texts)
            for split, side in enumerate(SIDES)
            for name in self.types
        }
        self.journal: dict[str, Any] = (
            read_json(journal) if journal.exists() else {"shards": 0, "sizes": [0] * len(paths), "digest": ""}
        )
        self.files = {}
        for (key, path), size in zip(paths.items(), self.journal["sizes"], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.files[key] = self.enter_context(path.open("ab"))
            if path.stat().st_size < size:
                raise EOFError(f"{path} is cut short")
            self.files[key].truncate(size)
            self.files[key].seek(size)

    def write(self, shards: Sequence[tuple[int, Shard]]) -> str:
        """Each comes with the number of its text. Returns the token digest."""
        for text, shard in tqdm(
            shards[self.journal["shards"] :], "Joining", disable=None, delay=2, leave=False
        ):
            self._add(text, shard.arrays("tokens"), shard.arrays("splits")["splits"])
            self._record()
            shard.file("tokens").write_bytes(b"")  # its name still tells that it was tokenised
        for (text, split, name), file in self.files.items():
            if name.endswith("_starts"):
                file.write(np.array(self._tokens_in(text, split), self.types[name]).tobytes())
        return str(self.journal["digest"])

    def _add(self, text: int, tokens: dict[str, Any], splits: np.ndarray) -> None:
        lengths = tokens["lengths"]
        edges = np.unique(np.append(0, np.cumsum(lengths)))
        # Each document's hash covers the one before, so the journal needs only the last.
        digest, ids = bytes.fromhex(self.journal["digest"]), tokens["ids"].astype("<u4").data
        for start, end in itertools.pairwise(edges.tolist()):
            chained = hashlib.sha256(digest)
            chained.update(ids[start:end])
            digest = chained.digest()
        self.journal["digest"] = digest.hex()
        opens_document, token_splits = np.zeros(len(ids), dtype=bool), np.repeat(splits, lengths)
        opens_document[edges[:-1]] = True
        for split in range(len(SIDES)):
            is_mine, before = token_splits == split, self._tokens_in(text, split)
            arrays = {
                "ids": tokens["ids"][is_mine],
                "opens_word": tokens["opens_word"][is_mine],
                "sentence_starts": before
                + np.flatnonzero((tokens["opens_sentence"] | opens_document)[is_mine]),
                "document_starts": before + np.flatnonzero(opens_document[is_mine]),
            }
            for name, values in arrays.items():
                self.files[text, split, name].write(values.astype(self.types[name]).tobytes())

    def _tokens_in(self, text: int, split: int) -> int:
        return self.files[text, split, "opens_word"].tell()

    def _record(self) -> None:
        for file, size in zip(self.files.values(), self.journal["sizes"], strict=True):
            if file.tell() > size:
                file.flush()
                os.fsync(file.fileno())
        self.journal |= {
            "shards": self.journal["shards"] + 1,
            "sizes": [file.tell() for file in self.files.values()],
        }
        write_json(self.journal_file, self.journal)
