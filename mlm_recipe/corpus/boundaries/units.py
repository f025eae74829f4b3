"""The units that word-level masking takes whole: real words, or collocations. They are found once."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.boundaries import words
from mlm_recipe.corpus.boundaries.collocations import BLOCK, Collocations
from mlm_recipe.corpus.cached_arrays import cached_file
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.spelling import Spelling
from mlm_recipe.messages import RecipeError, count, log

LONGEST_UNIT = 32  # pieces; anything longer is masked piece by piece
NOTABLE_SHARE = 0.01
Splitter = Literal["icu", "none"]


class MaskingUnits:
    """`store` is the given one, with the units marked in its `opens_word`."""

    def __init__(
        self, store: TokenStore, spelling: Spelling | None, masking: str, splitter: Splitter | None
    ) -> None:
        self.spelling: Any = spelling
        self.masking, self.splitter = masking, splitter
        self._words = self._with_real_words(store)
        self.store = self._with_collocations(self._words)
        if masking != "token":
            _warn_of_long_units(self.store)

    def mark(self, other: TokenStore) -> TokenStore:
        """The same for more text of the same corpus."""
        return self._with_collocations(self._with_real_words(other))

    def _with_real_words(self, store: TokenStore) -> TokenStore:
        def find() -> Iterator[np.ndarray]:
            if not words.has_splitter():
                raise RecipeError(f"word_splitter is icu. {words.INSTALL_ADVICE}, or set it to none.")
            return words.real_word_starts(store, self.spelling)

        return (
            _marked(store, "words_icu", find) if self.masking != "token" and self.splitter == "icu" else store
        )

    def _with_collocations(self, store: TokenStore) -> TokenStore:
        if self.masking != "pmi":
            return store
        name = f"collocations_{self.splitter}"
        return _marked(store, name, lambda: map(self._collocations.unit_starts, store.stretches(BLOCK)))

    @cached_property
    def _collocations(self) -> Collocations:
        found = Collocations(self._words, self.spelling.has_letter_or_digit)
        log.info(f"Found {count(len(found), 'collocation')} in the training text.")
        if not len(found):
            log.warning("With no collocations, masking pmi is masking whole_word. It needs more text.")
        return found


def corpus_units(stores: Sequence[TokenStore], tokenizer: Any, recipe: Recipe) -> list[MaskingUnits]:
    spelling, splitter = None, recipe.word_splitter
    if recipe.masking != "token":
        spelling = Spelling(tokenizer)
        splitter = splitter or _choose_splitter(stores, spelling, recipe.masking)
    return [MaskingUnits(store, spelling, recipe.masking, splitter) for store in stores]


def _choose_splitter(stores: Sequence[TokenStore], spelling: Spelling, masking: str) -> Splitter:
    share = max(words.unspaced_share(store, spelling) for store in stores)
    if share < NOTABLE_SHARE:
        return "none"
    if words.has_splitter() or all(
        store.folder and (store.folder / "words_icu.bin").exists() for store in stores
    ):
        return "icu"
    log.warning(
        f"{share:.0%} of the text is in a script without spaces, such as Chinese, Japanese or Thai. There "
        f"masking {masking} works per character or per phrase, not per word. {words.INSTALL_ADVICE}."
    )
    return "none"


def _marked(store: TokenStore, name: str, find: Callable[[], Iterator[np.ndarray]]) -> TokenStore:
    if cached_file(store, name, find) is None or store.folder is None:
        return dataclasses.replace(store, opens_word=np.concatenate(list(find())), folder=None)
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
