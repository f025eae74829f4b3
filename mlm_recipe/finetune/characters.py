"""Gives a task's characters tokens of their own where the tokenizer would lose them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import AddedToken

from mlm_recipe.corpus.tokenization.coverage import stripped_share
from mlm_recipe.corpus.tokenization.tokenizer import as_text
from mlm_recipe.corpus.tokenization.vocabulary import id_count
from mlm_recipe.messages import RecipeError, count, log

SAMPLED_CHARACTERS, NOTED_SHARE, MOST_UNKNOWN_SHARE = 200_000, 0.001, 0.5


def _pieces(tokenizer: Any, words: Sequence[str]) -> list[list[int]]:
    settings = {"add_special_tokens": False, "verbose": False, **as_text(tokenizer)}
    parts = (words[at : at + 2000] for at in range(0, len(words), 2000))
    return [ids for part in parts for ids in tokenizer(list(part), **settings)["input_ids"]]


def add_characters(tokenizer: Any, texts: Sequence[str], name: str) -> dict[str, Any]:
    """In place. Returns how many it added, and the share of letters that the tokenizer strips of marks."""
    unknown, seen = tokenizer.unk_token_id, Counter(word for text in texts for word in text.split())
    unread = {word for word, ids in zip(seen, _pieces(tokenizer, list(seen)), strict=True) if unknown in ids}
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None

    def characters(words: Any) -> set[str]:
        found = set().union(*words)
        return {
            each for own in found for each in (normalizer.normalize_str(own) if normalizer else own).strip()
        }

    # A vocabulary of whole words knows no letter alone, and a token for one would cut its words up.
    in_read_words, every = characters(seen.keys() - unread), sorted(characters(seen) - {"▁", " "})
    lost = [
        each
        for each, alone, doubled in zip(
            every, *(_pieces(tokenizer, [x * n for x in every]) for n in (1, 2)), strict=True
        )
        if not alone or (unknown in alone + doubled and each not in in_read_words)
    ]
    if lost:
        tokenizer.add_tokens([AddedToken(each, normalized=True) for each in lost])
        log.info(
            f"The tokenizer of '{name}' gets {count(len(lost), 'character')} that it lacked: {' '.join(lost[:20])}"
        )
    words = sorted(unread)
    still = [word for word, ids in zip(words, _pieces(tokenizer, words), strict=True) if ids == [unknown]]
    if (
        share := sum(len(x) * seen[x] for x in still) / max(1, sum(len(x) * n for x, n in seen.items()))
    ) > MOST_UNKNOWN_SHARE:
        raise RecipeError(
            f"The tokenizer of '{name}' cannot read {share:.0%} of the text, such as '{still[0]:.40}'. Use a model "
            "for this kind of text, or pretrain one with 'mlm-recipe train'."
        )
    step = 1 + sum(map(len, texts)) // SAMPLED_CHARACTERS
    if (
        stripped := stripped_share(tokenizer, [text[:SAMPLED_CHARACTERS] for text in texts[::step]])
    ) >= NOTED_SHARE:
        log.warning(
            f"The tokenizer of '{name}' strips the marks from {stripped:.1%} of the letters, so words that differ "
            "only in those look the same. A cased or multilingual model keeps them."
        )
    return {"added_characters": len(lost), "stripped_share": stripped}


@torch.no_grad()
def add_embeddings(model: Any, tokenizer: Any, known: int) -> None:
    """For the ids from `known` on. They are drawn like the others, so they start as far apart."""
    if (size := id_count(tokenizer)) > known:
        deviation, mean = torch.std_mean(model.get_input_embeddings().weight[:known], dim=0)
        if size > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(size, mean_resizing=False)
        drawn = torch.randn(size - known, len(mean), generator=torch.Generator().manual_seed(0))
        model.get_input_embeddings().weight[known:size] = mean + deviation * drawn
