"""Settles each document's split.

Holding out follows a hash of the text, so it is the same for every seed, file order and file format, and
copies of a document all fall on one side.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlm_recipe.corpus.readers.sources import LONG_DOCUMENT, Source
from mlm_recipe.corpus.shards import Shard
from mlm_recipe.messages import RecipeError

TRAIN, HELD_OUT, SKIPPED = range(3)
TOLERANCE = 2.5  # how many times more or less than its percentage the held-out text may be
SHORTEST_STRETCH, LONGEST_STRETCH, HELD_OUT_STRETCHES = 500, 50_000, 8


class SplitSource:
    def __init__(
        self, source: Source, split: int, shards: list[Shard], lines: int, findings: Counter[str]
    ) -> None:
        if not shards:
            raise RecipeError(
                f"No text was found in {source.name}. Check the path, and text_column if it has fields."
            )
        self.source, self.shards, self.lines, self.findings = source, shards, lines, findings
        hashes, sizes, self.cost = [], [], 0
        for index in (shard.arrays() for shard in shards):
            hashes.append(index["hashes"])
            sizes.append(index["sizes"])
            self.cost += int(index["cost"])
        self.hashes, self.sizes = np.concatenate(hashes), np.concatenate(sizes)
        self.whole_documents = len(self.hashes)  # before any was cut into stretches
        self.starts = np.cumsum([0, *map(len, hashes)])
        self.splits = np.full(len(self.hashes), split, dtype=np.uint8)

    def by_shard(self) -> Iterator[tuple[Shard, np.ndarray]]:
        """Each with its documents' splits."""
        return zip(self.shards, np.split(self.splits, self.starts[1:-1]), strict=True)


@dataclass
class CorpusSplit:
    """One corpus of the recipe."""

    train: SplitSource | None
    held_out: SplitSource | None
    duplicates: int = 0  # training documents that repeat an earlier one
    leaked: int = 0  # and those left out because they are held out somewhere

    @property
    def sources(self) -> list[SplitSource]:
        return [source for source in (self.train, self.held_out) if source is not None]

    @property
    def kept(self) -> int:
        return sum(int((source.splits != SKIPPED).sum()) for source in self.sources)


def needed_stretch(train: SplitSource) -> int | None:
    """The size to cut long documents into, if whole ones cannot make up the held-out share."""
    if train.sizes.max() <= LONG_DOCUMENT or _suits(train, _held_out_by_count(train)):
        return None
    wanted = train.sizes.sum(dtype=np.int64) * train.source.recipe.validation_split_percentage / 100
    return int(np.clip(wanted / HELD_OUT_STRETCHES, SHORTEST_STRETCH, LONGEST_STRETCH))


def _held_out_by_count(train: SplitSource) -> np.ndarray:
    distinct, percentage = _distinct(train.hashes), train.source.recipe.validation_split_percentage
    return train.hashes < distinct[min(int(len(distinct) * percentage / 100 + 0.5), len(distinct) - 1)]


def _held_out_by_size(train: SplitSource) -> np.ndarray:
    """In the order of their hashes, but none that alone would overshoot."""
    distinct, which = np.unique(train.hashes, return_inverse=True)
    sizes = np.bincount(which, train.sizes)
    wanted = sizes.sum() * train.source.recipe.validation_split_percentage / 100
    sizes[sizes > min(TOLERANCE * wanted, sizes.sum() / 2)] = 0
    return np.isin(train.hashes, distinct[(sizes > 0) & (np.cumsum(sizes) - sizes / 2 < wanted)])


def _suits(train: SplitSource, is_held_out: np.ndarray) -> bool:
    recipe = train.source.recipe
    share = train.sizes[is_held_out].sum(dtype=np.int64) / train.sizes.sum(dtype=np.int64)
    wanted = recipe.validation_split_percentage / 100
    if share > max(0.5, 1.5 * wanted):
        return False
    is_small = train.sizes.max() <= LONG_DOCUMENT
    return is_small or wanted / TOLERANCE <= share <= wanted * TOLERANCE


def _distinct(hashes: np.ndarray) -> np.ndarray:
    ordered = np.sort(hashes)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def split_corpora(corpus_splits: Sequence[CorpusSplit]) -> None:
    """A document that any of the corpora holds out is trained on in none."""
    for corpus_split in corpus_splits:
        if corpus_split.train is not None:
            corpus_split.duplicates = _split(corpus_split.train, holds_out=corpus_split.held_out is None)
    held_out = held_out_hashes(corpus_splits)
    for corpus_split in corpus_splits:
        if (train := corpus_split.train) is not None:
            is_leaked = (train.splits == TRAIN) & is_among(train.hashes, held_out)
            train.splits[is_leaked], corpus_split.leaked = SKIPPED, int(is_leaked.sum())
            if not (train.splits == TRAIN).any():
                raise RecipeError(
                    f"Every document of {train.source.name} is also in the held-out text, which leaves "
                    "nothing to train on. Give other eval_files, or none."
                )


def _split(train: SplitSource, holds_out: bool) -> int:
    if holds_out:
        is_held_out = _held_out_by_count(train)
        is_usable = not train.source.stretch and _suits(train, is_held_out)
        train.splits[is_held_out if is_usable else _held_out_by_size(train)] = HELD_OUT
    if train.source.recipe.deduplicate:
        is_first = np.zeros(len(train.hashes), dtype=bool)
        is_first[np.unique(train.hashes, return_index=True)[1]] = True
        train.splits[~is_first] = SKIPPED
    return len(train.hashes) - len(_distinct(train.hashes))


def held_out_hashes(corpus_splits: Sequence[CorpusSplit]) -> np.ndarray:
    """Sorted."""
    return np.unique(
        np.concatenate([s.hashes[s.splits == HELD_OUT] for each in corpus_splits for s in each.sources])
    )


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
