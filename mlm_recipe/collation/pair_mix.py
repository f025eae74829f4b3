"""Gives shares of the packed sequences a second task: guessing a copy's swapped share, or finding a crop.

A sequence's task follows from its key. The first sequences of its step give the text that is swapped in, and
the crops that are its negatives. So no way of dividing a step changes a loss.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.collation.packing import Sequences
from mlm_recipe.collation.randomness import Purpose, below, hashed, uniform
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.tokenization.vocabulary import text_table

Text = tuple[np.ndarray, np.ndarray]  # what `PairMix._text` returns
PAIR_LENGTHS = (21, 32, 42, 64)  # a sequence draws one, and holds as many such pairs as fit
FEWEST_PAIR_TOKENS, MEAN_RUN, TURNED_SHARE = 4, 2, 0.5
MOST_NEGATIVES = 128


@dataclass(frozen=True)
class PairMix:
    copy_share: float
    contrast_share: float
    template: Template
    is_text: np.ndarray  # by id

    @classmethod
    def of(cls, tokenizer: Any, copy_share: float, contrast_share: float) -> Self:
        return cls(copy_share, contrast_share, Template.of(tokenizer, copy_share > 0), text_table(tokenizer))

    def __call__(self, sequences: Sequences, negatives: Sequences) -> tuple[Sequences, dict[str, np.ndarray]]:
        """The sequences to mask, and the tasks' own parts of the batch."""
        draw, labels = uniform(Purpose.PAIR_TASK, sequences.keys), {}
        if self.contrast_share:
            assert sequences.nearby_ids is not None and negatives.nearby_ids is not None
            labels["contrast_labels"] = np.where(draw >= 1 - self.contrast_share, 0, UNSCORED)
            labels["nearby_ids"], labels["negative_ids"] = (
                sequences.nearby_ids,
                negatives.nearby_ids[:MOST_NEGATIVES],
            )
        if self.copy_share:
            sequences, labels["copy_labels"] = self._with_copies(sequences, draw < self.copy_share, negatives)
        return sequences, labels

    def matches(self, batch: Batch) -> np.ndarray:
        """1 at a token that the other half of its pair shows too, and -1 at one that it does not.

        These follow from the masked batch, so that the model sees all that it needs. The rest are 0.
        """
        ids, documents = batch["input_ids"].numpy(), batch["document_ids"].numpy()
        is_asked = self.is_text[ids] & (batch["copy_labels"].numpy()[:, :1] != UNSCORED)
        # The halves' tokens are numbered apart, so that a twin differs in the last bit alone.
        is_middle = ids == self.template.middle[0]
        middles = is_middle.cumsum(1)
        half = middles > np.maximum.accumulate(middles * (batch["position_ids"].numpy() == 0), 1)
        pair = np.arange(len(ids))[:, None] * ids.shape[1] + documents
        numbers = (2 * (pair * len(self.is_text) + ids) + half)[is_asked]
        matches = np.zeros(ids.shape, dtype=np.float32)
        matches[is_asked] = np.where(np.isin(numbers ^ 1, numbers), 1, -1)
        return matches

    def _with_copies(
        self, sequences: Sequences, is_chosen: np.ndarray, donors: Sequences
    ) -> tuple[Sequences, np.ndarray]:
        """The labels have a column for each pair. Pair n of a sequence is its document n + 1."""
        count, length = sequences.input_ids.shape
        choices = np.array([max(1, length // each) for each in PAIR_LENGTHS])
        drawn = choices[below(len(choices), Purpose.COPY, sequences.keys)]
        labels = np.full((count, choices.max()), UNSCORED, dtype=np.float32)
        (own, own_sizes), others = self._text(sequences), self._text(donors, MOST_NEGATIVES)
        sizes = np.minimum(own_sizes // drawn, length // drawn - self.template.overhead)
        is_chosen = is_chosen & (sizes >= FEWEST_PAIR_TOKENS)
        blanks = {"input_ids": self.template.pad, "document_ids": 0, "position_ids": 0, "opens_word": True}
        arrays = {
            name: np.where(is_chosen[:, None], blank, array)
            for name, blank in blanks.items()
            if (array := getattr(sequences, name)) is not None
        } | {"token_type_ids": np.zeros((count, length), dtype=np.int64)}
        for pairs in np.unique(drawn[is_chosen]):
            chosen = np.flatnonzero(is_chosen & (drawn == pairs))
            framed, shares = self._pairs(own[chosen], sizes[chosen], sequences.keys[chosen], others, pairs)
            labels[chosen, :pairs] = shares.reshape(len(chosen), pairs)
            for name, array in arrays.items():
                array[chosen, : length - length % pairs] = framed[name].reshape(len(chosen), -1)
        return replace(sequences, **arrays), labels

    def _pairs(
        self, own: np.ndarray, sizes: np.ndarray, keys: np.ndarray, donors: Text, pairs: int
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A line for each pair, made of `sizes` of its sequence's tokens; and its swapped share."""
        (count, length, _), (others, other_sizes) = own.shape, donors
        sequence, number = np.divmod(np.arange(count * pairs)[:, None], pairs)
        keys, size, place = (
            hashed(Purpose.COPY, keys[sequence], number),
            sizes[sequence],
            np.arange(length // pairs),
        )
        first, places, is_swapped = _copy_places(keys, size, place)
        donor = below(len(others), keys, 5)
        swaps = others[donor, (below(length, keys, 6) + place) % other_sizes[donor].clip(1)]
        text = np.where(
            is_swapped[..., None], swaps, own[sequence, (number * size + places).clip(0, length - 1)]
        )
        framed = self._framed(text, first, size)
        framed["document_ids"] = framed["document_ids"] * (number + 1)
        return framed, is_swapped.sum(1, keepdims=True) / (size - first)

    def _text(self, sequences: Sequences, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's tokens of text first, with whether they open a word; and how many it has."""
        ids = sequences.input_ids[:most]
        opens = np.ones_like(ids) if sequences.opens_word is None else sequences.opens_word[:most]
        order = np.argsort(~(is_text := self.is_text[ids]), axis=1, kind="stable")
        return np.take_along_axis(np.stack([ids, opens], 2), order[..., None], 1), is_text.sum(1)

    def _framed(self, text: np.ndarray, first: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        """`size` tokens in the tokenizer's pair template, cut after `first`."""
        template, place = self.template, np.arange(text.shape[1])
        middle_at, end_at = len(template.start) + first, template.overhead - len(template.end) + size
        index = place - len(template.start) - len(template.middle) * (place >= middle_at)
        ids, opens = np.take_along_axis(text, index.clip(0)[..., None], 1).transpose(2, 0, 1)
        is_filled = place < size + template.overhead
        ids = np.where(is_filled, ids, template.pad)
        for at, tokens in ((0 * size, template.start), (middle_at, template.middle), (end_at, template.end)):
            np.put_along_axis(ids, at + np.arange(len(tokens)), np.array([tokens], dtype=np.int64), 1)
        is_second = is_filled & (place >= middle_at + template.middle_in_first)
        return {
            "input_ids": ids,
            "document_ids": is_filled,
            "position_ids": place * is_filled,
            "token_type_ids": is_second * template.second_segment_id,
            "opens_word": (opens > 0) | ~self.is_text[ids],
        }


def _copy_places(
    keys: np.ndarray, size: np.ndarray, place: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A passage's length, where in it each token of the pair comes from, and which are swapped instead.

    Of `size` tokens, about the first half is the passage. The copy is swapped in runs, and may be turned to
    start anywhere, so that a token's twin is at no fixed distance.
    """
    first = (size * (0.42 + 0.2 * uniform(keys, 0))).round().astype(np.int64)
    turn = below(first, keys, 1) * (uniform(keys, 7) < TURNED_SHARE)
    places = np.where(place < first, place, (place + turn) % first)
    run = (uniform(keys, 2, place) < 1 / MEAN_RUN).cumsum(1)
    is_drawn = uniform(keys, 3, run) < 1.1 * uniform(keys, 4) - 0.05  # so that some are whole, either way
    return first, places, (is_drawn | (place >= 2 * first)) & (place >= first) & (place < size)
