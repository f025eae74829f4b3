"""Tokenises documents, and finds the tokens that open a word or a sentence."""

import bisect
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mlm_recipe.corpus.store import Document
from mlm_recipe.corpus.tokenizer import id_count, special_ids


class DocumentEncoder:
    def __init__(self, tokenizer: Any) -> None:
        # A copy, so that these settings are never saved with the user's tokenizer.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # a literal "[MASK]" is only text
        self.is_reserved = np.zeros(id_count(tokenizer), dtype=bool)
        self.is_reserved[[i for i in special_ids(tokenizer) if i != tokenizer.unk_token_id]] = True

    def encode(self, texts: list[str]) -> Iterator[Document]:
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = np.array(encoding.ids, dtype=np.int64)
            opens_word = np.diff(np.array(encoding.word_ids, dtype=np.int64), prepend=-1) != 0
            offsets, token_end = encoding.offsets, operator.itemgetter(1)
            firsts = {bisect.bisect_right(offsets, at, key=token_end) for at in sentence_starts(text) if at}
            sentences = np.array(sorted((firsts | {0}) - {len(ids)}), dtype=np.int64)
            document = Document(ids, opens_word, sentences)
            yield self._spell_out(document) if self.is_reserved[ids].any() else document

    def _spell_out(self, document: Document) -> Document:
        """Unigram can match a special string as a piece of its own vocabulary: use its characters."""
        pieces = [[index] for index in document.ids.tolist()]
        for at in np.flatnonzero(self.is_reserved[document.ids]):
            characters = self.backend.id_to_token(pieces[at][0])
            pieces[at] = [
                token.id for character in characters for token in self.backend.model.tokenize(character)
            ]
        starts = np.cumsum([0, *map(len, pieces)])
        opens_word = np.zeros(starts[-1], dtype=bool)
        opens_word[starts[:-1]] = document.opens_word
        return Document(np.concatenate(pieces), opens_word, starts[document.sentence_starts])


def sentence_starts(text: str) -> Iterator[int]:
    """Character positions. Every line opens a sentence; within one, the end marks of any script do."""
    import sentencex  # only here, so that a prepared corpus trains without it

    line_start = 0
    for line in text.split("\n"):
        for sentence in sentencex.get_sentence_boundaries("en", line):
            if sentence["text"].strip():
                yield line_start + sentence["start_index"]
        line_start += len(line) + 1
