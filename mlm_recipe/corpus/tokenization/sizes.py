"""Chooses the kind and the size of a new tokenizer."""

import math
from collections.abc import Sequence

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.shards import sample_cost
from mlm_recipe.corpus.tokenization.pieces import with_forms
from mlm_recipe.messages import log

# A corpus of so many characters suits so many pieces. A smaller one has fewer, by the first power.
USUAL_CHARACTERS, USUAL_PIECES, SHRINKING, GROWTH = 45e6, 24576, 0.8, 0.14
FEWEST_MERGED, BYTES_PER_PIECE = 256, 200
MOST_TOKENS, TOKENS_PER_WIDTH, SIZE_STEP = 2**17, 128, 4096
MOST_RESIDUES, CHARACTERS_PER_TOKEN = 32, 4.5
SAMPLED_TEXTS, SAMPLED_CHARACTERS = 100, 10_000


def chosen_settings(recipe: Recipe, texts: Sequence[str], characters: float) -> tuple[str, int, bool]:
    """The kind, the size and whether to lower-case. `texts` sample a corpus of so many characters."""
    kind, lowercase = usual_kind(recipe), bool(recipe.lowercase)
    glimpse = "".join(text[:SAMPLED_CHARACTERS] for text in texts[:: 1 + len(texts) // SAMPLED_TEXTS])
    if recipe.tokenizer_type is None and recipe.vocab_size is None and _has_no_words(glimpse):
        if lowercase:
            log.info("This text has no words, so case is kept unless tokenizer_type is given.")
        kind, lowercase = "character", False
    if recipe.vocab_size:
        return kind, recipe.vocab_size, lowercase
    sampled = sum(map(sample_cost, texts))
    size = sum(len(text.encode()) for text in texts) * max(1, characters / sampled)
    pieces = _learnable(size, max(characters, sampled))
    if pieces < USUAL_PIECES:
        alphabet = 256 if kind == "bpe" else len(set().union(*texts)) * (2 if kind == "wordpiece" else 1)
        pieces = min(USUAL_PIECES, alphabet + pieces)
    cased = sum(x.islower() or x.isupper() for x in glimpse) / max(1, sum(x.isalpha() for x in glimpse))
    tokens = with_forms(pieces, 0 if lowercase else cased) if kind in ("lossless", "character") else pieces
    return kind, max(tokens, grown_size(recipe, characters)), lowercase


def usual_kind(recipe: Recipe) -> str:
    return recipe.tokenizer_type or ("wordpiece" if recipe.lowercase else "lossless")


def likely_vocab_size(recipe: Recipe, corpus_tokens: int) -> int:
    """For English text that is not at hand."""
    characters = CHARACTERS_PER_TOKEN * corpus_tokens
    pieces = _learnable(characters, characters)
    tokens = with_forms(pieces, not recipe.lowercase) if usual_kind(recipe) == "lossless" else pieces
    return max(tokens, grown_size(recipe, characters))


def _learnable(size: float, characters: float) -> int:
    """In a small text most of a large vocabulary is seen once or twice, and can only be learned by heart.

    `size` is in bytes. Few, since endings that are pieces of their own carry over to new words.
    """
    by_rule = USUAL_PIECES * min(1, characters / USUAL_CHARACTERS) ** SHRINKING
    return max(FEWEST_MERGED, round(min(size // BYTES_PER_PIECE, by_rule)))


def grown_size(recipe: Recipe, characters: float) -> int:
    """What a large corpus repays, unless the run reads little of it or the model is narrow. Otherwise 0."""
    read = min(characters, CHARACTERS_PER_TOKEN * (recipe.max_tokens or math.inf))
    width = recipe.model_config.get("hidden_size")
    most = TOKENS_PER_WIDTH * width if type(width) is int else MOST_TOKENS
    size = min(USUAL_PIECES * (read / USUAL_CHARACTERS) ** GROWTH, most, MOST_TOKENS)
    return 0 if size < USUAL_PIECES + 2 * SIZE_STEP else int(size // SIZE_STEP * SIZE_STEP)


def _has_no_words(text: str) -> bool:
    """As in DNA and proteins, where a longer token is an accident of where the text was cut."""
    return len(set(text)) <= MOST_RESIDUES and text.count(" ") < len(text) / 100
