"""Adds a domain's words to a tokenizer: those that are given, and those that the corpus shows."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tokenizers import AddedToken

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.boundaries.words import UNSPACED
from mlm_recipe.corpus.readers.decoding import read_lines, tidy
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, count, log

LEAST_COUNT, SHORTEST, LONGEST = 5, 4, 40
WORDS_FOR_A_NEW_ONE, FEWEST_NEW, MOST_NEW_SHARE = 100, 200, 0.2  # the share is of the vocabulary


def given_words(recipe: Recipe) -> list[str]:
    words = list(recipe.new_words or ())
    if recipe.new_words_file:
        path = user_path(recipe.new_words_file)
        if not path.is_file():
            raise RecipeError(f"new_words_file {path} does not exist. Check the path.")
        words += read_lines(path, recipe.encoding)
    return list(dict.fromkeys(filter(None, map(tidy, words))))


def pieces_of(word: str, tokenizer: Any) -> list[int]:
    """As it stands inside a sentence."""
    return list(tokenizer.encode(f" {word}", add_special_tokens=False, verbose=False))


def _normaliser(tokenizer: Any) -> Callable[[str], str]:
    """An uncased tokenizer matches added words in any case."""
    return str.lower if pieces_of("The", tokenizer) == pieces_of("the", tokenizer) else str


def mine_words(texts: Iterable[str], tokenizer: Any, wanted: int | None) -> list[str]:
    """The words whose own token would save the most pieces. With no number, as many as the text can teach."""
    seen: Counter[str] = Counter()
    for text in map(_normaliser(tokenizer), texts):
        seen.update(re.findall(r"[^\s!-@\[-`{-~\u2000-\u206f\xa0-\xbf]+", text))
    if wanted is None:
        wanted = min(seen.total() // WORDS_FOR_A_NEW_ONE, int(MOST_NEW_SHARE * len(tokenizer)))
        if wanted < FEWEST_NEW or not tokenizer.is_fast:
            return []
    savings = {
        word: times * (len(pieces_of(word, tokenizer)) - 1)
        for word, times in seen.items()
        if times >= LEAST_COUNT and SHORTEST <= len(word) <= LONGEST and word[0].isalpha()
        if not UNSPACED.search(word)
    }
    return sorted(filter(savings.get, savings), key=lambda word: (-savings[word], word))[:wanted]


def with_words(tokenizer: Any, words: list[str]) -> Any:
    """A copy. A new word matches only whole, so that it never splits a longer one."""
    extended, vocabulary = copy.deepcopy(tokenizer), tokenizer.get_vocab()
    words = list(dict.fromkeys(map(_normaliser(tokenizer), words)))

    def is_known(word: str) -> bool:
        ids = pieces_of(word, tokenizer)
        return word in vocabulary or (len(ids) == 1 and ids != [tokenizer.unk_token_id])

    new = [word for word in words if not is_known(word)]
    extended.add_tokens([AddedToken(x, single_word=not UNSPACED.search(x), lstrip=True) for x in new])
    shown, known = f", such as {', '.join(new[:8])}" if new else "", len(words) - len(new)
    log.info(f"Added {count(len(new), 'word')} to the tokenizer{shown}. It had {known:,} already.")
    return extended
