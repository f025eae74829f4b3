"""Reads all the text once, to refuse bad input before the long work and to settle each document's split.

Holding out follows a hash of the text, so it is the same for every seed, file order and file format, and
copies of a document all fall on one side.
"""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

from mlm_recipe.corpus.readers.sources import Source
from mlm_recipe.corpus.tokenization.encoding import segments
from mlm_recipe.messages import RecipeError

TRAIN, HELD_OUT, SKIPPED = range(3)
SAMPLE_SEGMENT = 10_000
UNSPACED_COST = 10  # text with few spaces has few repeated words, and is that much harder to learn from


class SplitSource:
    def __init__(self, source: Source, split: int) -> None:
        self.source, self.characters, self.cost, self.part_starts = source, 0, 0, [0]
        hashes = array("Q")
        with tqdm(desc="Reading", unit="char", unit_scale=True, disable=None, delay=2, leave=False) as bar:
            for part in range(source.parts):
                for text in source.read(part):
                    hashes.append(text_hash(text))
                    self.characters += len(text)
                    self.cost += sample_cost(text)
                    bar.update(len(text))
                self.part_starts.append(len(hashes))
        if not hashes:
            raise RecipeError(
                f"No text was found in {source.name}. Check the path, and text_column if it has fields."
            )
        self.hashes = np.frombuffer(hashes, dtype=np.uint64)
        self.splits = np.full(len(hashes), split, dtype=np.uint8)
        self.notes = [f"{finding}: {number:,}." for finding, number in source.findings.items()]

    def read(self, part: int) -> Iterator[tuple[str, int]]:
        """Each document that is kept, and its split."""
        places = iter(range(self.part_starts[part], self.part_starts[part + 1]))
        for text in self.source.read(part):
            if (at := next(places, None)) is None or text_hash(text) != self.hashes[at]:
                break
            if self.splits[at] != SKIPPED:
                yield text, int(self.splits[at])
        else:
            if next(places, None) is None:
                return
        raise RecipeError(f"{self.source.name} changed while it was being read. Run the command again.")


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

    def held_out_documents(self) -> Iterator[str]:
        for each in self.sources:
            for part in range(each.source.parts):
                yield from (text for text, split in each.read(part) if split == HELD_OUT)

    def sample(self, budget: int) -> Iterator[str]:
        """Training text only, taken evenly."""
        if self.train is None:
            return
        share, credit = budget / self.train.cost, 0.0
        for part in range(self.train.source.parts):
            for text, split in self.train.read(part):
                for segment in segments(text, SAMPLE_SEGMENT) if split == TRAIN else ():
                    if credit >= 0:
                        credit -= sample_cost(segment)
                        yield segment
                    credit += min(1.0, share) * sample_cost(segment)


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def sample_cost(text: str) -> int:
    return len(text) * (1 if len(text) < 40 or 20 * text.count(" ") > len(text) else UNSPACED_COST)


def split_corpora(sources: Sequence[tuple[Source | None, Source | None]]) -> list[CorpusSplit]:
    """A document that any of the corpora holds out is trained on in none."""
    corpus_splits = [
        CorpusSplit(
            SplitSource(train, TRAIN) if train else None, SplitSource(apart, HELD_OUT) if apart else None
        )
        for train, apart in sources
    ]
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
    return corpus_splits


def _split(train: SplitSource, holds_out: bool) -> int:
    recipe, ordered = train.source.recipe, np.sort(train.hashes)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if holds_out:
        wanted = min(int(len(distinct) * recipe.validation_split_percentage / 100 + 0.5), len(distinct) - 1)
        train.splits[train.hashes < distinct[wanted]] = HELD_OUT
    if recipe.deduplicate:
        is_first = np.zeros(len(ordered), dtype=bool)
        is_first[np.unique(train.hashes, return_index=True)[1]] = True
        train.splits[~is_first] = SKIPPED
    return len(ordered) - len(distinct)


def held_out_hashes(corpus_splits: Sequence[CorpusSplit]) -> np.ndarray:
    """Sorted."""
    return np.unique(
        np.concatenate([s.hashes[s.splits == HELD_OUT] for each in corpus_splits for s in each.sources])
    )


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), dtype=bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values
