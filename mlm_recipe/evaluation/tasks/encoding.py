"""Turns labelled examples into padded sequences, and an encoder's output into one vector for each label."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mlm_recipe.collation.template import Template
from mlm_recipe.evaluation.tasks.loading import Example


class Encoded(NamedTuple):
    ids: list[int]
    segments: list[int]
    words: list[int] | None  # where each word is read; without them, the mean of the sequence is
    first_label: int  # among all the labels of the examples, in order


def text_sequences(texts: Sequence[tuple[str, ...]], tokenizer: Any, length: int) -> list[Encoded]:
    settings = {
        "truncation": True,
        "max_length": length,
        "split_special_tokens": True,
        "return_token_type_ids": True,
    }
    encoded = tokenizer(*map(list, zip(*texts, strict=True)), **settings)
    sequences = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    return [
        Encoded(ids or [tokenizer.pad_token_id], kinds or [0], None, n)
        for n, (ids, kinds) in enumerate(sequences)
    ]


def word_sequences(
    examples: Sequence[Example], tokenizer: Any, length: int, is_causal: bool
) -> Iterator[Encoded]:
    """A long sentence is split, so that every word is scored. A decoder knows a word at its end."""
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
                sequence = template.start + ids + template.end
                yield Encoded(sequence, [0] * len(sequence), places, labels)
                ids, places, labels = [], [], labels + len(places)
            if word is not None:
                places.append(len(template.start) + len(ids) + is_causal * (len(pieces[word]) - 1))
                ids += pieces[word]


def batches(
    sequences: Sequence[Encoded], size: int, generator: torch.Generator | None = None
) -> list[list[Encoded]]:
    """Of like lengths, so that little is padding. With a generator, in a new order each time."""
    order = (
        range(len(sequences))
        if generator is None
        else torch.randperm(len(sequences), generator=generator).tolist()
    )
    pool = len(sequences) if generator is None else 20 * size
    pools = [
        sorted((sequences[n] for n in order[at : at + pool]), key=lambda sequence: len(sequence.ids))
        for at in range(0, len(sequences), pool)
    ]
    found = [each[at : at + size] for each in pools for at in range(0, len(each), size)]
    return found if generator is None else [found[n] for n in torch.randperm(len(found), generator=generator)]


def vectors(encoder: Any, batch: Sequence[Encoded], pad_id: int) -> tuple[Tensor, Tensor]:
    """And the number of the label that each is for."""

    def padded(sequences: Iterator[list[int]], fill: int) -> Tensor:
        return pad_sequence([torch.tensor(sequence) for sequence in sequences], True, fill).to(encoder.device)

    inputs = {"input_ids": padded((sequence.ids for sequence in batch), pad_id)}
    inputs["attention_mask"] = mask = padded(([1] * len(sequence.ids) for sequence in batch), 0)
    if getattr(encoder.config, "type_vocab_size", 0) >= 2:
        inputs["token_type_ids"] = padded((sequence.segments for sequence in batch), 0)
    hidden = encoder(**inputs).last_hidden_state.float()
    if batch[0].words is None:
        means = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return means, torch.tensor([sequence.first_label for sequence in batch])
    places = [
        (n, at, sequence.first_label + k)
        for n, sequence in enumerate(batch)
        for k, at in enumerate(sequence.words or ())
    ]
    sequences, columns, labels = torch.tensor(places).T
    return hidden[sequences, columns], labels
