"""Cuts sequences into texts of every length, from a query's to a passage's."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.tokenization.vocabulary import text_table

SHORTEST, LONGEST_QUERY = 10, 32
FULL_STOPS = ".?!。？！।؟"


class Cropper:
    """`prompts` open a query and a document."""

    def __init__(self, tokenizer: Any, prompts: Sequence[str]) -> None:
        self.template, self.is_text = Template.of(tokenizer, pair=False), text_table(tokenizer)
        self.starts = [
            self.template.start + tokenizer.encode(each, add_special_tokens=False) for each in prompts
        ]
        self.is_full_stop = np.zeros_like(self.is_text)
        self.is_full_stop[
            [index for token, index in tokenizer.get_vocab().items() if token in FULL_STOPS]
        ] = 1

    def __call__(self, sequences: Sequences, versions: int | None) -> Sequences:
        """With `versions`, a sequence is cut in only that many ways, however often it comes."""
        keys, ids = sequences.keys, np.full_like(sequences.input_ids, self.template.pad)
        if versions:
            contents = np.array([zlib.crc32(row.tobytes()) for row in sequences.input_ids])
            keys = hashed(contents, below(versions, Purpose.CROP, keys))
        documents, positions = np.zeros_like(ids), np.zeros_like(ids)
        for row, key in enumerate(keys):
            is_text, at = self.is_text[sequences.input_ids[row]], 0
            text, owners = sequences.input_ids[row, is_text], sequences.document_ids[row, is_text]
            for number, crop in enumerate(self._crops(text, owners, int(key), ids.shape[1]), start=1):
                place, at = slice(at, at + len(crop)), at + len(crop)
                ids[row, place], documents[row, place], positions[row, place] = crop, number, range(len(crop))
        return replace(
            sequences, input_ids=ids, document_ids=documents, position_ids=positions, opens_word=None
        )

    def _crops(self, text: np.ndarray, owners: np.ndarray, key: int, room: int) -> list[list[int]]:
        """Of about one length. Each ends with a sentence where it can, and what does not fit is left out."""
        draws, crops, at = iter(uniform(Purpose.CROP, key, np.arange(2 * room + 2))), [], 0
        usual, end = SHORTEST * (2 * room / SHORTEST) ** next(draws), self.template.end
        while at < len(text):
            size, is_query = max(1, round(usual * (0.5 + next(draws)))), next(draws) < 0.5
            last = np.searchsorted(owners, owners[at], side="right")
            start = self.starts[not (is_query and min(size, last - at) <= LONGEST_QUERY)]
            if (room := room - len(start) - len(end)) < 1:
                break
            stop = min(last, at + size, at + room)
            if stop < min(last, at + room) and len(stops := np.flatnonzero(self.is_full_stop[text[at:stop]])):
                stop = at + stops[-1] + 1 if 3 * stops[-1] >= size else stop
            crops.append([*start, *text[at:stop].tolist(), *end])
            room, at = room - (stop - at), stop
        return crops
