"""Turns labelled examples into padded rows, and an encoder's output into one vector for each label."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mlm_recipe.collation.template import Template
from mlm_recipe.evaluation.tasks import Example


class Row(NamedTuple):
    ids: list[int]
    segments: list[int]
    words: list[int] | None  # where each word is read; without them, the mean of the row is
    first_label: int  # among all the labels of the examples, in order


def text_rows(texts: Sequence[tuple[str, ...]], tokenizer: Any, length: int) -> list[Row]:
    settings = {
        "truncation": True,
        "max_length": length,
        "split_special_tokens": True,
        "return_token_type_ids": True,
    }
    encoded = tokenizer(*map(list, zip(*texts, strict=True)), **settings)
    rows = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    return [
        Row(ids or [tokenizer.pad_token_id], kinds or [0], None, n) for n, (ids, kinds) in enumerate(rows)
    ]


def word_rows(examples: Sequence[Example], tokenizer: Any, length: int, is_causal: bool) -> Iterator[Row]:
    """A long sentence takes several rows, so that every word is scored. A decoder knows a word at its end."""
    template, labels = Template.of(tokenizer, pair=False), 0
    room, words = template.room(length), sorted({word for example in examples for word in example.texts})
    encoded = tokenizer(
        [f" {word}" for word in words], add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    nothing = [tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id]
    pieces = {word: ids[:room] or nothing for word, ids in zip(words, encoded["input_ids"], strict=True)}
    for example in examples:
        ids: list[int] = []
        places: list[int] = []
        for word in (*example.texts, None):
            if word is None or len(ids) + len(pieces[word]) > room:
                row = template.start + ids + template.end
                yield Row(row, [0] * len(row), places, labels)
                ids, places, labels = [], [], labels + len(places)
            if word is not None:
                places.append(len(template.start) + len(ids) + is_causal * (len(pieces[word]) - 1))
                ids += pieces[word]


def batches(rows: Sequence[Row], size: int, generator: torch.Generator | None = None) -> list[list[Row]]:
    """Of like lengths, so that little is padding. With a generator, in a new order each time."""
    order = range(len(rows)) if generator is None else torch.randperm(len(rows), generator=generator).tolist()
    pool = len(rows) if generator is None else 20 * size
    pools = [
        sorted((rows[n] for n in order[at : at + pool]), key=lambda row: len(row.ids))
        for at in range(0, len(rows), pool)
    ]
    found = [each[at : at + size] for each in pools for at in range(0, len(each), size)]
    return found if generator is None else [found[n] for n in torch.randperm(len(found), generator=generator)]


def vectors(encoder: Any, batch: Sequence[Row], pad_id: int) -> tuple[Tensor, Tensor]:
    """And the number of the label that each is for."""

    def padded(rows: Iterator[list[int]], fill: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, fill).to(encoder.device)

    inputs = {"input_ids": padded((row.ids for row in batch), pad_id)}
    inputs["attention_mask"] = mask = padded(([1] * len(row.ids) for row in batch), 0)
    if getattr(encoder.config, "type_vocab_size", 0) >= 2:
        inputs["token_type_ids"] = padded((row.segments for row in batch), 0)
    hidden = encoder(**inputs).last_hidden_state.float()
    if batch[0].words is None:
        means = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return means, torch.tensor([row.first_label for row in batch])
    places = [
        (n, at, row.first_label + k) for n, row in enumerate(batch) for k, at in enumerate(row.words or ())
    ]
    rows, columns, labels = torch.tensor(places).T
    return hidden[rows, columns], labels
