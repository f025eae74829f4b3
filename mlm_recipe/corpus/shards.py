"""Reads all the text once, into shards that any process can take up, and that an interrupted build keeps.

So bad input is refused before the long work, and no later pass parses a file again.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlm_recipe.corpus.readers.sources import Piece, Source
from mlm_recipe.corpus.tokenization.encoder import in_batches, segments
from mlm_recipe.corpus.workers import Processes, in_workers
from mlm_recipe.files import read_json, wait_until_visible
from mlm_recipe.messages import RecipeError
from mlm_recipe.storage.drafts import atomic_file, write_json

TRAIN, HELD_OUT, SKIPPED = range(3)
JOBS_PER_WORKER = 2  # with fewer, starting it takes longer than it saves
SHARD_CHARACTERS, SAMPLE_SEGMENT = 8_000_000, 10_000
UNSPACED_COST = 10  # text with few spaces has few repeated words, and is that much harder to learn from


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def sample_cost(text: str) -> int:
    return len(text) * (1 if len(text) < 40 or 20 * text.count(" ") > len(text) else UNSPACED_COST)


@dataclass(frozen=True)
class Shard:
    """Some consecutive documents. Its text is dropped once its tokens are saved."""

    stem: Path

    def file(self, kind: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{kind}")

    def documents(self) -> list[str]:
        return self.file("text").read_bytes().decode().split("\0")

    def arrays(self, kind: str = "index") -> dict[str, np.ndarray]:
        with np.load(self.file(kind)) as saved:
            return dict(saved)

    def save_arrays(self, kind: str, **arrays: Any) -> None:
        with atomic_file(self.file(kind)) as file:
            np.savez(file, **arrays)

    def write(self, documents: Sequence[str]) -> None:
        with atomic_file(self.file("text")) as file:
            file.write("\0".join(documents).encode())  # no tidied text holds one
        costs = [[sample_cost(each) for each in segments(text, SAMPLE_SEGMENT)] for text in documents]
        self.save_arrays(
            "index",
            hashes=np.array([text_hash(text) for text in documents], np.uint64),
            sizes=np.array([len(text) for text in documents], np.int32),
            segments=np.array([len(each) for each in costs], np.int32),
            segment_costs=np.array([*itertools.chain(*costs)], np.int32),
            cost=sum(map(sample_cost, documents)),
        )


class ShardedText:
    """A source as it was read, with the hash, size and split of each document."""

    def __init__(self, source: Source, records: Sequence[Path]) -> None:
        self.source, self.shards, self.lines, self.findings = source, list[Shard](), 0, Counter[str]()
        for path in records:
            wait_until_visible(path)
            record = read_json(path)
            self.shards += [_shard_of(path, number) for number in range(record["shards"])]
            self.lines += record["lines"]
            self.findings.update(record["findings"])
            source.is_sample |= record["is_sample"]
        if not self.shards:
            raise RecipeError(
                f"No text was found in {source.name}. Check the path, and text_column if it has fields."
            )
        indexes = ((x["hashes"], x["sizes"], int(x["cost"])) for x in map(Shard.arrays, self.shards))
        hashes, sizes, costs = zip(*indexes, strict=True)
        self.hashes, self.sizes, self.cost = np.concatenate(hashes), np.concatenate(sizes), sum(costs)
        self.whole_documents = len(self.hashes)  # before any long one was cut
        self.splits = np.full(len(self.hashes), TRAIN, dtype=np.uint8)
        # Each shard with a view of its documents' splits.
        own_splits = np.split(self.splits, np.cumsum([*map(len, hashes)])[:-1])
        self.by_shard = list(zip(self.shards, own_splits, strict=True))


def read_shards(source: Source | None, folder: Path, group: Processes, workers: int) -> ShardedText | None:
    """Every process reads its share, and only the main one gets the result."""
    if source is None:
        return None
    pieces = group.first(source.pieces, SHARD_CHARACTERS)
    records = [folder / f"{number}.json" for number in range(len(pieces))]

    def read_share() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        share = list(zip(pieces, records, strict=True))[group.rank :: group.size]
        left = [(own, record) for own, record in share if not record.exists()]
        in_workers(partial(_read_job, source), left, min(workers, len(left) // JOBS_PER_WORKER), "Reading")

    group.each(read_share)
    return group.each(lambda: None if group.rank else ShardedText(source, records))


def _read_job(source: Source, job: tuple[list[Piece], Path]) -> None:
    """It ends by writing its record."""
    pieces, record = job
    source.findings.clear()
    documents = itertools.chain.from_iterable(map(source.read_piece, pieces))
    shards = lines = 0
    for texts in in_batches(documents, 1.5 * SHARD_CHARACTERS):
        if not (shard := _shard_of(record, shards)).file("index").exists():
            shard.write(texts)
        shards, lines = shards + 1, lines + sum(text.count("\n") + 1 for text in texts)
    found = {"findings": source.findings, "is_sample": source.is_sample}
    write_json(record, {"shards": shards, "lines": lines} | found)


def _shard_of(record: Path, number: int) -> Shard:
    return Shard(record.with_name(f"{record.stem}-{number}"))
