"""A few sentences with one word hidden, and the model's guesses."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.store import TokenStore

SHORTEST, LONGEST, MOST_TRIES = 8, 28, 2000


class FilledMask(NamedTuple):
    text: str
    answer: str
    guesses: list[tuple[str, float]]


@torch.no_grad()
def filled_masks(model: Any, tokenizer: Any, store: TokenStore, number: int) -> Iterator[FilledMask]:
    """Sentences and words are drawn with a fixed seed, before the model sees them."""
    template, random = Template.of(tokenizer, pair=False), np.random.default_rng(0)
    longest = min(LONGEST, template.room(tokenizer.model_max_length))
    sentences = len(store.sentence_starts) - 1
    for sentence in random.choice(sentences, min(sentences, MOST_TRIES), replace=False):
        start, end = store.sentence_starts[sentence : sentence + 2]
        if not SHORTEST <= end - start <= longest:
            continue
        ids, opens_word = store.ids[start:end].tolist(), np.append(store.opens_word[start:end], True)
        words = [
            at
            for at in np.flatnonzero(opens_word[:-1] & opens_word[1:])
            if tokenizer.decode([ids[at]]).strip().isalpha()
        ]
        if not words:
            continue
        at = int(random.choice(words))
        answer, ids[at] = tokenizer.decode([ids[at]]), tokenizer.mask_token_id
        row = torch.tensor([template.start + ids + template.end], device=model.device)
        best = model(input_ids=row)[0][0, len(template.start) + at].softmax(0).topk(3)
        guesses = [(tokenizer.decode([int(i)]).strip(), float(p)) for p, i in zip(*best, strict=True)]
        space = " " if answer.startswith(" ") else ""
        text = tokenizer.decode(ids).replace(tokenizer.mask_token, space + tokenizer.mask_token)
        yield FilledMask(" ".join(text.split()), answer.strip(), guesses)
        number -= 1
        if not number:
            return
