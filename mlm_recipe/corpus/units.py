"""The units that word-level masking takes whole: real words, or collocations. They are found once."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
from filelock import FileLock

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus import words
from mlm_recipe.corpus.collocations import BLOCK, Collocations
from mlm_recipe.corpus.spelling import Spelling
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.files import atomic_file
from mlm_recipe.messages import RecipeError, count, log

LONGEST_UNIT = 32  # pieces; anything longer is masked piece by piece
NOTABLE_SHARE = 0.01


class MaskingUnits:
    """Marks a store's units in its `opens_word`. `splitter` is what `word_splitter: auto` came to."""

    def __init__(self, store: TokenStore, tokenizer: Any, recipe: Recipe) -> None:
        self.masking, self.splitter, self.store = recipe.masking, recipe.word_splitter, store
        if self.masking == "token":
            return
        self.spelling = Spelling(tokenizer)
        self.splitter = self.splitter or self._choose_splitter()
        self._collocations: Collocations | None = None
        self._words = store
        if self.splitter == "icu":
            self._words = _marked(store, "words_icu", self._real_word_starts)
        self.store = self._words
        if self.masking == "pmi":
            self.store = _marked(self._words, f"collocations_{self.splitter}", self._collocation_starts)
        _warn_of_long_units(self.store)

    def _choose_splitter(self) -> Literal["icu", "none"]:
        share = words.unspaced_share(self.store, self.spelling)
        if share < NOTABLE_SHARE:
            return "none"
        if words.has_splitter() or (self.store.folder and (self.store.folder / "words_icu.bin").exists()):
            return "icu"
        log.warning(
            f"{share:.0%} of the text is in a script without spaces, such as Chinese, Japanese or Thai. "
            f"There masking {self.masking} works per character or per phrase, not per word. "
            f"{words.INSTALL_ADVICE}."
        )
        return "none"

    def _real_word_starts(self, store: TokenStore) -> Iterator[np.ndarray]:
        if not words.has_splitter():
            raise RecipeError(f"word_splitter is icu. {words.INSTALL_ADVICE}, or set it to none.")
        return words.real_word_starts(store, self.spelling)

    def _collocation_starts(self, store: TokenStore) -> Iterator[np.ndarray]:
        if self._collocations is None:
            self._collocations = Collocations(self._words, self.spelling.has_letter_or_digit)
            log.info(f"Found {count(len(self._collocations), 'collocation')} in the training text.")
            if not len(self._collocations):
                log.warning("With no collocations, masking pmi is masking whole_word. It needs more text.")
        return map(self._collocations.unit_starts, store.stretches(BLOCK))


def _marked(store: TokenStore, name: str, find: Callable[[TokenStore], Iterator[np.ndarray]]) -> TokenStore:
    if store.folder is None:
        return dataclasses.replace(store, opens_word=np.concatenate(list(find(store))))
    path = store.folder / f"{name}.bin"

    def is_whole() -> bool:
        return path.exists() and path.stat().st_size == len(store.ids)

    if not is_whole():
        with FileLock(path.with_name(f".{name}.lock")):
            if not is_whole():
                with atomic_file(path) as file:
                    file.writelines(block.tobytes() for block in find(store))
    return TokenStore.open(store.folder, store.ids.dtype.str, name)


def _warn_of_long_units(store: TokenStore) -> None:
    sizes = np.concatenate(
        [
            np.diff(np.flatnonzero(stretch.opens_word), prepend=0, append=len(stretch.ids))
            for stretch in store.stretches(10_000, 1_000_000)
        ]
    )
    if (share := sizes[sizes > LONGEST_UNIT].sum() / sizes.sum()) > 10 * NOTABLE_SHARE:
        log.warning(
            f"{share:.0%} of the tokens are in words of over {LONGEST_UNIT} pieces, where each piece counts "
            "as a word."
        )
