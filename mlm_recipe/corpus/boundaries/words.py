"""Finds the words of scripts that are written without spaces, with ICU's dictionaries."""

import importlib.util
import re
from collections.abc import Iterator

import numpy as np

from mlm_recipe.corpus.store import Stretch, TokenStore
from mlm_recipe.corpus.tokenization.spelling import Spelling

HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# Thai, Lao, Burmese, Khmer and kana beside it.
UNSPACED = re.compile(f"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff{HAN}]+")
BLOCK, SAMPLED_TOKENS = 100_000, 200_000
INSTALL_ADVICE = "Install the word splitter with 'pip install icu4py'"


def has_splitter() -> bool:
    return importlib.util.find_spec("icu4py") is not None


def unspaced_share(store: TokenStore, spelling: Spelling) -> float:
    """Of the characters in a sample that are not spaces."""
    pieces = (spelling.pieces[i] for part in store.stretches(1000, SAMPLED_TOKENS) for i in part.ids.tolist())
    text = b"".join(pieces).decode(errors="ignore").replace(" ", "")
    return sum(map(len, UNSPACED.findall(text))) / max(1, len(text))


def real_word_starts(store: TokenStore, spelling: Spelling) -> Iterator[np.ndarray]:
    """`opens_word` anew, a block at a time. Text in other scripts keeps the tokenizer's words."""
    han = re.compile(f"[{HAN}]")
    is_han = np.array([bool(han.search(piece.decode(errors="ignore"))) for piece in spelling.pieces])
    for stretch in store.stretches(BLOCK):
        pieces = [spelling.pieces[index] for index in stretch.ids.tolist()]
        if spelling.prefix:  # WordPiece puts spaces of its own around each Chinese character
            for at in np.flatnonzero(is_han[stretch.ids] | is_han[np.roll(stretch.ids, 1)]).tolist():
                pieces[at] = pieces[at].lstrip() or b" "
        yield _split(stretch, pieces) | stretch.opens_sentence


def _split(stretch: Stretch, pieces: list[bytes]) -> np.ndarray:
    from icu4py.breakers import WordBreaker

    text = b"".join(pieces).decode(errors="surrogateescape")
    decided = np.full(sum(map(len, pieces)) + 1, -1, dtype=np.int8)  # for each byte: 1 opens, 0 continues
    at = read = 0
    for run in UNSPACED.finditer(text):
        at += len(text[read : run.start()].encode(errors="surrogateescape"))
        first, read = at, run.end()
        for word in WordBreaker(run[0], "und"):
            size = len(word.encode())
            decided[at], decided[at + 1 : at + size] = 1, 0
            at += size
        decided[at] = 1
        if text[run.start() - 1 : run.start()] == " ":  # which may be a token, and part of this word
            decided[first] = -1
    verdicts = decided[np.cumsum([0, *map(len, pieces[:-1])])]
    return np.where(verdicts < 0, stretch.opens_word, verdicts == 1)
