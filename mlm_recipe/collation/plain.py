"""Turns the plain examples of a user's own data set into rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlm_recipe.collation.pairs import PairRows
from mlm_recipe.collation.randomness import Purpose, below
from mlm_recipe.collation.rows import Rows
from mlm_recipe.collation.template import Template
from mlm_recipe.corpus.store import Document, TokenStore
from mlm_recipe.messages import RecipeError

Example = Mapping[str, Any]
PAIR_LABEL_NAMES = ("next_sentence_label", "sentence_order_label")
SENTENCE_ENDS = (".", "!", "?", "。", "！", "？", "।", "؟", "\n")


def padded(examples: Sequence[Example], name: str, fill: int, default: int) -> np.ndarray:
    """One field of the examples, padded on the right. An example that lacks it gets `default`."""
    sizes = [len(example["input_ids"]) for example in examples]
    values = np.full((len(examples), max(1, *sizes)), fill, dtype=np.int64)
    for row, example, size in zip(values, examples, sizes, strict=True):
        row[:size] = np.asarray(example.get(name, default))
    return values


def padded_rows(examples: Sequence[Example], pad_id: int, keys: np.ndarray) -> Rows:
    """The examples as they are, with any segment ids and pair labels that they bring."""
    ids = padded(examples, "input_ids", pad_id, pad_id)
    attended = padded(examples, "attention_mask", 0, 1) * (ids != pad_id)
    rows = Rows(ids, attended, np.arange(ids.shape[1]) * attended, keys)
    if "token_type_ids" in examples[0]:
        rows.token_type_ids = padded(examples, "token_type_ids", 0, 0)
    for name in PAIR_LABEL_NAMES:
        if name in examples[0]:
            rows.pair_labels = np.array([int(example[name]) for example in examples])
    return rows


class PlainPairs:
    """Makes one pair from each example, which it takes to be a document."""

    def __init__(self, tokenizer: Any, is_special: np.ndarray, task: str, max_seq_length: int) -> None:
        self.template, self.task, self.max_seq_length = (
            Template.of(tokenizer, pair=True),
            task,
            max_seq_length,
        )
        self.template.room(max_seq_length)
        self.is_text = ~is_special
        if tokenizer.unk_token_id is not None:
            self.is_text[tokenizer.unk_token_id] = True
        texts = tokenizer.backend_tokenizer.decode_batch([[index] for index in range(len(is_special))])
        self.ends_sentence = np.array([text.endswith(SENTENCE_ENDS) for text in texts])

    def rows(self, examples: Sequence[Example], keys: np.ndarray) -> Rows:
        texts = [np.asarray(example["input_ids"], dtype=np.int64) for example in examples]
        documents = [self._document(text) for ids in texts if len(text := ids[self.is_text[ids]]) >= 2]
        if not documents:
            raise RecipeError("A pair needs an example of two or more tokens. Filter out shorter ones.")
        store = TokenStore.in_memory(documents)
        length = min(self.max_seq_length, 2 * max(len(d.ids) for d in documents) + self.template.overhead)
        # With no other document to draw from, the pair is a true one.
        is_alone = self.task == "nsp" and len(documents) == 1
        layout = PairRows(store, self.template, length, "sop" if is_alone else self.task)
        _, first, chunks = np.unique(layout.documents, return_index=True, return_counts=True)
        keys = keys[: len(first)]
        index = first + below(chunks, Purpose.ROW, keys)
        rows = layout.rows(index, int(keys[0] >> 1), all_true=is_alone)
        rows.keys = keys
        used = int(rows.document_ids.sum(axis=1).max())
        for name in ("input_ids", "document_ids", "position_ids", "token_type_ids"):
            setattr(rows, name, np.ascontiguousarray(getattr(rows, name)[:, :used]))
        return rows

    def _document(self, ids: np.ndarray) -> Document:
        starts = np.flatnonzero(self.ends_sentence[ids[:-1]]) + 1
        if not len(starts):
            starts = np.array([len(ids) // 2])
        return Document(ids, np.ones(len(ids), dtype=bool), np.append(0, starts))
