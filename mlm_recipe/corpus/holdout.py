"""Decides which whole documents are held out.

The choice follows a hash of the text, so it is the same for every seed, file order and file
format, and copies of a document all fall on one side.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlm_recipe.corpus.sources import Source
from mlm_recipe.messages import RecipeError


@dataclass
class Split:
    """A surveyed corpus. Surveying reads all of it, so bad input is refused before the long work."""

    train: Source
    held_out: Source | None
    held_out_hashes: set[int]
    documents: int
    characters: int
    notes: list[str]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        """Each document in reading order, and whether it is held out."""
        for text in self.train:
            is_held_out = text_hash(text) in self.held_out_hashes
            if not (is_held_out and self.held_out):
                yield text, is_held_out
        for text in self.held_out or ():
            yield text, True


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def split_documents(train: Source, held_out: Source | None, percentage: float) -> Split:
    hashes, characters, notes = _survey(train)
    documents = len(hashes)
    if held_out is None:
        distinct = np.unique(hashes)
        chosen = distinct[: min(int(len(distinct) * percentage / 100 + 0.5), len(distinct) - 1)]
    else:
        chosen, _, held_out_notes = _survey(held_out)
        notes += held_out_notes
        leaked = int(np.isin(hashes, chosen).sum())
        if leaked == documents:
            raise RecipeError(
                f"Every document of {train.name} is also in the held-out text, which leaves nothing to "
                "train on. Give other eval_files, or none."
            )
        if leaked:
            notes.append(f"Training documents left out because they are also held out: {leaked:,}.")
        documents += len(chosen) - leaked
    return Split(train, held_out, set(chosen.tolist()), documents, characters, notes)


def _survey(source: Source) -> tuple[np.ndarray, int, list[str]]:
    facts = np.fromiter(((text_hash(text), len(text)) for text in source), dtype=np.dtype((np.uint64, 2)))
    if not len(facts):
        raise RecipeError(
            f"No text was found in {source.name}. Check the path, and text_column if it has fields."
        )
    notes = [f"{finding}: {number:,}." for finding, number in source.findings.items()]
    return facts[:, 0], int(facts[:, 1].sum()), notes
