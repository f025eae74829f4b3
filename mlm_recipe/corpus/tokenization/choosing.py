"""Chooses what a recipe leaves open about the tokenizer that it trains."""

from collections.abc import Sequence
from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.shards import sample_cost
from mlm_recipe.migrate import PREPARING_VERSION

MOST_TOKENS, FEWEST_MERGED, BYTES_PER_TOKEN = 24576, 256, 200
CHARACTERS_FOR_MOST, GROWTH = 45e6, 0.8
MOST_RESIDUES, CHARACTERS_PER_TOKEN = 32, 4.5


def stated_settings(recipe: Recipe) -> tuple[Any, ...]:
    """All that the choice takes from the recipe. It names the cache."""
    return recipe.tokenizer_type, recipe.vocab_size, recipe.lowercase, PREPARING_VERSION


def chosen_settings(recipe: Recipe, texts: Sequence[str]) -> tuple[str, int, bool]:
    """The arguments of `train_tokenizer`."""
    usual = "character" if recipe.vocab_size is None and _has_no_words(texts) else "wordpiece"
    kind = recipe.tokenizer_type or usual
    lowercase = kind != "character" if recipe.lowercase is None else recipe.lowercase
    return kind, recipe.vocab_size or _fitting_size(texts, kind), lowercase


def _fitting_size(texts: Sequence[str], kind: str) -> int:
    """In a small text most of a large vocabulary is seen once or twice, and can only be learned by heart."""
    learnable = _learnable(sum(len(text.encode()) for text in texts), sum(map(sample_cost, texts)))
    if learnable >= MOST_TOKENS:
        return MOST_TOKENS
    alphabet = 256 if kind == "bpe" else len(set().union(*texts)) * (2 if kind == "wordpiece" else 1)
    return min(MOST_TOKENS, alphabet + max(FEWEST_MERGED, learnable))


def likely_vocab_size(corpus_tokens: int) -> int:
    """For English text that is not at hand."""
    characters = round(CHARACTERS_PER_TOKEN * corpus_tokens)
    return min(MOST_TOKENS, FEWEST_MERGED + _learnable(characters, characters))


def _learnable(size: int, characters: float) -> int:
    """`size` is in bytes. Few, since endings that are pieces of their own carry over to new words."""
    return min(size // BYTES_PER_TOKEN, round(MOST_TOKENS * (characters / CHARACTERS_FOR_MOST) ** GROWTH))


def _has_no_words(texts: Sequence[str]) -> bool:
    """As in DNA and proteins, where a longer token is an accident of where the text was cut."""
    sample = "".join(text[:10_000] for text in texts[:100])
    return len(set(sample)) <= MOST_RESIDUES and sample.count(" ") < len(sample) / 100
