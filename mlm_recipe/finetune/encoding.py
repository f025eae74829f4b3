"""Turns labelled examples into padded sequences, and a model's output into one line for each label."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.tokenization.tokenizer import as_text
from mlm_recipe.models.backbones import has_segment_embeddings, is_causal


class Encoded(NamedTuple):
    ids: list[int]
    segments: list[int]
    words: list[int] | None  # where each word is read; without them, the mean of the sequence is
    first_label: int  # among all the labels of the examples, in order


def text_sequences(texts: Sequence[tuple[str, ...]], tokenizer: Any, length: int) -> list[Encoded]:
    settings = {
        "truncation": True,
        "max_length": length,
        **as_text(tokenizer),
        "return_token_type_ids": True,
    }
    encoded = tokenizer(*map(list, zip(*texts, strict=True)), **settings)
    sequences = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
    return [
        Encoded(ids or [tokenizer.pad_token_id], kinds or [0], None, n)
        for n, (ids, kinds) in enumerate(sequences)
    ]


def word_sequences(
    sentences: Sequence[tuple[str, ...]], tokenizer: Any, length: int, is_causal: bool
) -> Iterator[Encoded]:
    """As running text, split if long, so that every word is scored. A decoder knows a word at its end."""
    template, labels = Template.of(tokenizer, pair=False), 0
    spaced = [[f" {word}" if at else word for at, word in enumerate(words)] for words in sentences]
    room, words = template.room(length), sorted({word for words in spaced for word in words})
    encoded = tokenizer(words, add_special_tokens=False, **as_text(tokenizer), verbose=False)
    nothing = [tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id]
    pieces = {word: ids[:room] or nothing for word, ids in zip(words, encoded["input_ids"], strict=True)}
    bare_space = tokenizer.convert_tokens_to_ids("Ġ")  # which a pipeline takes for no part of the word
    for sentence in spaced:
        ids: list[int] = []
        places: list[int] = []
        for word in (*sentence, None):
            if word is None or len(ids) + len(pieces[word]) > room:
                sequence = template.start + ids + template.end
                yield Encoded(sequence, [0] * len(sequence), places, labels)
                ids, places, labels = [], [], labels + len(places)
            if word is not None:
                last = len(own := pieces[word]) - 1
                read_at = last if is_causal else min(last, own[0] == bare_space != tokenizer.unk_token_id)
                places.append(len(template.start) + len(ids) + read_at)
                ids += own


def sequences_of(
    texts: Sequence[tuple[str, ...]], kind: str, tokenizer: Any, config: Any, length: int
) -> list[Encoded]:
    if not texts:
        return []
    if kind == "tagging":
        return list(word_sequences(texts, tokenizer, length, is_causal(config)))
    return text_sequences(texts, tokenizer, length)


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


def padded_inputs(batch: Sequence[Encoded], model: Any, pad_id: int) -> dict[str, Tensor]:
    def padded(sequences: Iterator[list[int]], fill: int) -> Tensor:
        return pad_sequence([torch.tensor(sequence) for sequence in sequences], True, fill).to(model.device)

    inputs = {"input_ids": padded((sequence.ids for sequence in batch), pad_id)}
    inputs["attention_mask"] = padded(([1] * len(sequence.ids) for sequence in batch), 0)
    if has_segment_embeddings(model.config):
        inputs["token_type_ids"] = padded((sequence.segments for sequence in batch), 0)
    return inputs


def at_labels(values: Tensor, batch: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """From values for each sequence or each position: those that have a label, and its number."""
    if batch[0].words is None:
        return values, torch.tensor([sequence.first_label for sequence in batch])
    places = [
        (n, at, sequence.first_label + k)
        for n, sequence in enumerate(batch)
        for k, at in enumerate(sequence.words or ())
    ]
    sequences, columns, labels = torch.tensor(places).T
    return values[sequences, columns], labels


def vectors(encoder: Any, batch: Sequence[Encoded], pad_id: int) -> tuple[Tensor, Tensor]:
    """A text's is the mean of its positions."""
    inputs = padded_inputs(batch, encoder, pad_id)
    hidden, mask = encoder(**inputs).last_hidden_state.float(), inputs["attention_mask"][..., None]
    return at_labels((hidden * mask).sum(1) / mask.sum(1) if batch[0].words is None else hidden, batch)


@torch.no_grad()
def for_each_label(
    compute: Callable[[list[Encoded]], tuple[Tensor, Tensor]], sequences: Sequence[Encoded], size: int = 64
) -> Tensor:
    """In the order of the examples."""
    parts = tqdm(batches(sequences, size), "Encoding", leave=False, disable=None, delay=1)
    found, labels = zip(*map(compute, parts), strict=True)
    return torch.cat(found)[torch.cat(labels).argsort()]
