"""A prepared corpus, as a run uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlm_recipe import migrate
from mlm_recipe.config.mixture import Entry
from mlm_recipe.corpus import statistics as text_statistics
from mlm_recipe.corpus.readers.sources import Source
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.writing import SIDES, store_folder
from mlm_recipe.files import read_json
from mlm_recipe.messages import count, log

STATISTICS_FILE, COUNTS_FILE, HASHES_FILE = "corpus.json", "token_counts.npy", "held_out_hashes.npy"
HELD_OUT_FILE = "held_out.json"  # of each text: its first held-out documents
SHOWN_TOKENS = 50


@dataclass(frozen=True)
class Text:
    """One of a recipe's corpora. A lone one has no name. When streaming, `train` is a sample of `source`."""

    name: str
    weight: float  # its share of the sequences
    source: Source | None
    train: TokenStore
    held_out: TokenStore
    token_counts: np.ndarray  # over the training text
    stats: dict[str, Any]


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokenizer: Any
    texts: list[Text]
    stats: dict[str, Any]

    @property
    def trained(self) -> list[Text]:
        return [text for text in self.texts if text.weight]

    @property
    def token_counts(self) -> np.ndarray:
        """As the weights mix them."""
        total = sum(len(text.train.ids) for text in self.trained)
        return np.sum([t.token_counts * (t.weight * total / len(t.train.ids)) for t in self.trained], axis=0)

    def held_out_hashes(self) -> np.ndarray:
        return np.load(self.folder / HASHES_FILE)

    def held_out_documents(self) -> list[str] | None:
        """Of the first text. None if the corpus holds only their tokens."""
        return read_json(path) if (path := self.folder / "0" / HELD_OUT_FILE).exists() else None


def read_texts(
    folder: Path, entries: Sequence[Entry], sources: Sequence[Source | None]
) -> tuple[list[Text], dict[str, Any]]:
    """And the statistics of them all."""
    stats = migrate.corpus_statistics(folder / STATISTICS_FILE)
    stores = [
        [TokenStore.open(store_folder(folder, number, side), stats["id_type"]) for side in SIDES]
        for number in range(len(entries))
    ]
    weights = [len(s[0].ids) if e.weight is None else e.weight for e, s in zip(entries, stores, strict=True)]
    texts = [
        Text(
            entry.name,
            weights[number] / sum(weights),
            sources[number],
            stores[number][0],
            stores[number][1],
            np.load(folder / str(number) / COUNTS_FILE),
            stats["texts"][number],
        )
        for number, entry in enumerate(entries)
    ]
    totals = {key: sum(text.stats[key] for text in texts) for key in ("documents", "tokens")}
    return texts, stats | totals


def describe(corpus: Corpus, entries: Sequence[Entry], is_tokenizer_given: bool) -> None:
    for text, entry in zip(corpus.texts, entries, strict=True):
        name, percentage = f"{text.name}: " if text.name else "", entry.recipe.validation_split_percentage
        for note in text.stats["notes"]:
            log.info(name + note)
        if text.train.documents:
            tokens = text.train.ids[: min(SHOWN_TOKENS, text.train.document_starts[1])].tolist()
            start = text.stats["first_document"] or corpus.tokenizer.decode(tokens)
            log.info(f"{name}The first document starts: {' ⏎ '.join(start.splitlines())}")
        training = "A sample of the training text" if text.stats["is_sample"] else "Training text"
        for side, store in ((training, text.train), ("Held-out text", text.held_out)):
            if store.documents:
                sizes = f"{count(store.documents, 'document')}, {count(len(store.ids), 'token')}"
                log.info(f"{name}{side}: {sizes}.")
        if not text.held_out.documents and percentage:
            log.warning(
                f"{name}The corpus is too small to hold out {percentage:g}% of its documents, so all "
                "of it is trained on and there are no held-out scores. For scores, give --eval_files, a "
                "larger --validation_split_percentage or a finer --document_separator."
            )
        for trouble in text_statistics.troubles(text.stats, is_tokenizer_given):
            log.warning(name + trouble)
