"""Tokenises a corpus once, into a cache that is keyed on its content."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm.auto import tqdm

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.encoding import DocumentEncoder
from mlm_recipe.corpus.holdout import Split, split_documents, text_hash
from mlm_recipe.corpus.sources import open_sources
from mlm_recipe.corpus.store import StoreWriter, TokenStore
from mlm_recipe.corpus.tokenizer import id_count, load_tokenizer, tokenizer_fingerprint
from mlm_recipe.corpus.tokenizer_training import train_tokenizer
from mlm_recipe.files import atomic_folder, read_json, write_json
from mlm_recipe.messages import RecipeError, count, log

CORPUS_VERSION = 1
BATCH_CHARACTERS = 1_000_000
TOKENIZER_SAMPLE_CHARACTERS = 200_000_000
WORRYING_UNKNOWN_SHARE = 0.02


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokenizer: Any
    train: TokenStore
    held_out: TokenStore
    token_counts: np.ndarray  # over the training text
    facts: dict[str, Any]


class CorpusRequest:
    """A recipe's text and tokenizer. Making one is quick; `prepare` does the long work."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.train, self.held_out = open_sources(recipe)
        name = recipe.tokenizer_name
        self.given_tokenizer = load_tokenizer(name, recipe.objective) if name else None
        self.training = (recipe.tokenizer_type or "bpe", recipe.vocab_size or 8192, bool(recipe.lowercase))

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        given, held_out = self.given_tokenizer, self.held_out
        return {
            "training text": _digest(self.train.fingerprint()),
            "held-out text": _digest(
                held_out.fingerprint() if held_out else self.recipe.validation_split_percentage
            ),
            "tokenizer": _digest(self.training if given is None else tokenizer_fingerprint(given)),
        }

    def prepare(self) -> Corpus:
        cache = _cache_root(self.recipe)
        folder = cache / f"corpus-v{CORPUS_VERSION}-{_digest(self.fingerprint)}"
        corpus = self._open(folder)
        if corpus is not None:
            log.info(f"Reusing the prepared corpus in {folder}.")
        else:
            split = split_documents(self.train, self.held_out, self.recipe.validation_split_percentage)
            cache.mkdir(parents=True, exist_ok=True)
            # Other ranks and other runs wait here, then find the work done.
            with FileLock(cache / f".{folder.name}.lock"):
                if self._open(folder) is None:
                    with atomic_folder(folder) as draft:
                        _write_corpus(draft, split, self._tokenizer(split))
            corpus = self._read(folder)
        _describe(corpus, self.recipe)
        return corpus

    def _open(self, folder: Path) -> Corpus | None:
        """The cached corpus, unless it is absent or damaged."""
        try:
            return self._read(folder)
        except (OSError, ValueError, KeyError, EOFError):
            return None

    def _read(self, folder: Path) -> Corpus:
        facts = read_json(folder / "corpus.json")
        return Corpus(
            folder,
            load_tokenizer(folder / "tokenizer") if self.given_tokenizer is None else self.given_tokenizer,
            TokenStore.open(folder / "train", facts["id_type"]),
            TokenStore.open(folder / "held_out", facts["id_type"]),
            np.load(folder / "token_counts.npy"),
            facts,
        )

    def _tokenizer(self, split: Split) -> Any:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        one_in = 1 + split.characters // TOKENIZER_SAMPLE_CHARACTERS

        def sample() -> Iterator[str]:
            training_texts = (text for text, is_held_out in split if not is_held_out)
            return (text for n, text in enumerate(training_texts) if n == 0 or text_hash(text) % one_in == 0)

        log.info(f"Training a {self.training[0]} tokenizer of up to {self.training[1]:,} tokens.")
        return train_tokenizer(sample, *self.training)


def _cache_root(recipe: Recipe) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mlm-recipe")
    return Path(recipe.cache_dir or default).expanduser().absolute()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _batches(split: Split) -> Iterator[list[tuple[str, bool]]]:
    batch, size = [], 0
    for document in tqdm(split, "Tokenising", total=split.documents, unit=" documents", disable=None):
        batch.append(document)
        size += len(document[0]) + 100  # each document also has a fixed cost
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _write_corpus(folder: Path, split: Split, tokenizer: Any) -> None:
    encoder, digest, notes = DocumentEncoder(tokenizer), hashlib.sha256(), list(split.notes)
    token_counts = np.zeros(id_count(tokenizer), dtype=np.int64)
    id_type = "<u2" if len(token_counts) <= 2**16 else "<u4"
    documents = 0
    with (
        StoreWriter(folder / "train", id_type) as train,
        StoreWriter(folder / "held_out", id_type) as held_out,
    ):
        for batch in _batches(split):
            encoded = encoder.encode([text for text, _ in batch])
            for (_, is_held_out), document in zip(batch, encoded, strict=True):
                if not len(document.ids):
                    continue
                documents += 1
                digest.update(np.append(len(document.ids), document.ids).astype("<u4").tobytes())
                (held_out if is_held_out else train).add(document)
                if not is_held_out:
                    np.add.at(token_counts, document.ids, 1)
    unknown = 0 if tokenizer.unk_token_id is None else int(token_counts[tokenizer.unk_token_id])
    if unknown == train.tokens:
        raise RecipeError(
            f"No text was found in {split.train.name} that the tokenizer knows. Use another tokenizer, "
            "or train one with --tokenizer_type bpe."
        )
    if documents < split.documents:
        notes.append(f"Documents skipped because they gave no token: {split.documents - documents:,}.")
    tokenizer.save_pretrained(folder / "tokenizer")
    np.save(folder / "token_counts.npy", token_counts)
    facts = {
        "format_version": CORPUS_VERSION,
        "id_type": id_type,
        "documents": documents,
        "tokens": train.tokens + held_out.tokens,
        "token_digest": digest.hexdigest(),
        "unknown_share": unknown / train.tokens,
        "notes": notes,
    }
    write_json(folder / "corpus.json", facts)


def _describe(corpus: Corpus, recipe: Recipe) -> None:
    for note in corpus.facts["notes"]:
        log.info(note)
    for name, store in (("Training text", corpus.train), ("Held-out text", corpus.held_out)):
        if store.documents:
            log.info(f"{name}: {count(store.documents, 'document')}, {count(len(store.ids), 'token')}.")
    if not corpus.held_out.documents and recipe.validation_split_percentage:
        log.warning(
            f"The corpus is too small to hold out {recipe.validation_split_percentage:g}% of its documents, "
            "so all of it is trained on and there are no held-out scores. For scores, give --eval_files, "
            "a larger --validation_split_percentage or a finer --document_separator."
        )
    if corpus.facts["unknown_share"] > WORRYING_UNKNOWN_SHARE:
        log.warning(
            f"{corpus.facts['unknown_share']:.0%} of the tokens are unknown to the tokenizer and cannot be "
            "learned. --tokenizer_type bpe trains one that knows every character."
        )
