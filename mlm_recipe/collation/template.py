"""The special tokens that a tokenizer puts around one text, and around a pair."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from mlm_recipe.messages import RecipeError

Sample = tuple[list[int], list[int], list[int], tuple[int, ...]]  # ids, segments, where text is, line breaks


@dataclass(frozen=True)
class Template:
    """`start TEXT end`, or `start A middle B end` with a segment id for every part."""

    pad: int
    start: list[int]
    middle: list[int]
    end: list[int]
    second_segment_id: int = 0
    middle_in_first: int = 0  # how many tokens of `middle` belong to A's segment
    line_breaks: tuple[int, ...] = ()  # the tokens that are only that, if the tokenizer keeps them

    @property
    def overhead(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)

    @classmethod
    def of(cls, tokenizer: Any, pair: bool) -> Self:
        ids, segments, slots, breaks = (_sample if tokenizer.is_fast else _python_sample)(tokenizer, pair)
        first, last = slots[0], slots[-1]
        start, middle, end = ids[:first], ids[first + 1 : last], ids[last + 1 :]
        if pair and not (start and middle):
            raise RecipeError(
                "A pair task needs a tokenizer that opens a pair with a start token and separates its two "
                "texts, as in '[CLS] A [SEP] B [SEP]'. Use another tokenizer, or set pair_task to none."
            )
        in_first = segments[first + 1 : last].count(segments[first])
        return cls(tokenizer.pad_token_id, start, middle, end, segments[last], in_first, breaks)

    def room(self, max_seq_length: int) -> int:
        """How many tokens of text fit in a sequence."""
        least = self.overhead + (2 if self.middle else 1)
        if max_seq_length < least:
            raise RecipeError(
                f"max_seq_length {max_seq_length} leaves no room for text beside {self.overhead} special "
                f"tokens. Make it at least {least}."
            )
        return max_seq_length - self.overhead

    def text_places(self, first: np.ndarray, length: int) -> np.ndarray:
        """For each column of a pair whose A has `first` tokens, its place in A and B laid end to end."""
        place = np.arange(length) - len(self.start)
        return place - len(self.middle) * (place >= first + len(self.middle))

    def framed(self, ids: np.ndarray, first: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        """Pairs of `size` tokens, which stand at their `text_places` in `ids`, as fields of `Sequences`."""
        column = np.arange(ids.shape[1])
        middle_at, end_at = len(self.start) + first, self.overhead - len(self.end) + size
        is_filled = (column < size + self.overhead).astype(np.int64)
        ids = np.where(is_filled, ids, self.pad)
        for at, tokens in ((0 * size, self.start), (middle_at, self.middle), (end_at, self.end)):
            np.put_along_axis(ids, at + np.arange(len(tokens)), np.array([tokens], dtype=np.int64), 1)
        segments = is_filled * (column >= middle_at + self.middle_in_first) * self.second_segment_id
        layout = {"document_ids": is_filled, "position_ids": column * is_filled}
        return {"input_ids": ids, "token_type_ids": segments, **layout}


def _sample(tokenizer: Any, pair: bool) -> Sample:
    backend = tokenizer.backend_tokenizer
    if backend.padding or backend.truncation or backend.encode_special_tokens:  # a copy is slow to make
        backend = Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
    # A special token is the one text that surely encodes to something.
    sample = backend.encode(tokenizer.pad_token, tokenizer.pad_token if pair else None)
    slots = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    blank = backend.encode_batch(["\n", "\n\n"], add_special_tokens=False)
    breaks = tuple(index for text in blank for index in text.ids if "\n" in backend.decode([index]))
    return sample.ids, sample.type_ids, slots, breaks


def _python_sample(tokenizer: Any, pair: bool) -> Sample:
    texts = [[-1]] * (1 + pair)
    ids = tokenizer.build_inputs_with_special_tokens(*texts)
    segments = tokenizer.create_token_type_ids_from_sequences(*texts)
    slots = [at for at, index in enumerate(ids) if index == -1]
    return ids, segments if len(segments) == len(ids) else [0] * len(ids), slots, ()
