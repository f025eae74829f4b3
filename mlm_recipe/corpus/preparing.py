"""Tokenises a recipe's text once, into a cache that is keyed on its content."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from mlm_recipe.config.mixture import corpus_recipes
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus import facts as text_facts
from mlm_recipe.corpus.encoding import DocumentEncoder
from mlm_recipe.corpus.new_words import given_words, mine_words, with_words
from mlm_recipe.corpus.reading.digests import FileDigests
from mlm_recipe.corpus.reading.sources import SampledSource, Source, open_sources
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.survey import TextSurvey, held_out_hashes, survey_texts
from mlm_recipe.corpus.tokenizer import id_count, load_tokenizer, tokenizer_fingerprint
from mlm_recipe.corpus.tokenizer_training import train_tokenizer
from mlm_recipe.corpus.writing import JOURNAL_FILE, SIDES, CorpusWriter, store_folder
from mlm_recipe.files import atomic_folder, publish, read_json, unfinished, write_json
from mlm_recipe.machine import usable_cores
from mlm_recipe.messages import RecipeError, count, log

CORPUS_VERSION = 1
SAMPLE_CHARACTERS, SAMPLE_CHARACTERS_PER_TOKEN = 50_000_000, 2000  # to train a tokenizer on


@dataclass(frozen=True)
class Text:
    """One of a recipe's corpora. A lone one has no name. When streaming, `train` is a sample of `source`."""

    name: str
    weight: float  # its share of the rows
    source: Source | None
    train: TokenStore
    held_out: TokenStore
    token_counts: np.ndarray  # over the training text
    facts: dict[str, Any]


@dataclass(frozen=True)
class Corpus:
    folder: Path
    tokenizer: Any
    texts: list[Text]
    facts: dict[str, Any]

    @property
    def trained(self) -> list[Text]:
        return [text for text in self.texts if text.weight]

    @property
    def token_counts(self) -> np.ndarray:
        """As the weights mix them."""
        total = sum(len(text.train.ids) for text in self.trained)
        return np.sum([t.token_counts * (t.weight * total / len(t.train.ids)) for t in self.trained], axis=0)

    def held_out_hashes(self) -> np.ndarray:
        return np.load(self.folder / "held_out_hashes.npy")


class CorpusRequest:
    """A recipe's text and tokenizer. Making one is quick; `prepare` does the long work."""

    def __init__(self, recipe: Recipe, only_held_out: bool = False) -> None:
        self.recipe, self.entries = recipe, corpus_recipes(recipe, needs_training_text=not only_held_out)
        opened = (open_sources(entry.recipe) for entry in self.entries)
        self.whole = [(None if only_held_out and apart else train, apart) for train, apart in opened]
        self.sources = [
            (SampledSource(train) if train and recipe.streaming else train, apart)
            for train, apart in self.whole
        ]
        name = recipe.tokenizer_name or recipe.model_name_or_path
        self.given_tokenizer = load_tokenizer(name, recipe.objective) if name else None
        self.training = (recipe.tokenizer_type or "bpe", recipe.vocab_size, bool(recipe.lowercase))
        self.new_words = given_words(recipe)
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mlm-recipe")
        self.cache = Path(recipe.cache_dir or default).expanduser().absolute()
        self.digests = FileDigests(self.cache / ".digests")

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        given, pairs = self.given_tokenizer, list(zip(self.entries, self.sources, strict=True))
        training = [
            [train and train.fingerprint(self.digests), entry.recipe.deduplicate, entry.recipe.language]
            for entry, (train, _) in pairs
        ]
        held_out = [
            apart.fingerprint(self.digests) if apart else entry.recipe.validation_split_percentage
            for entry, (_, apart) in pairs
        ]
        tokenizer = self.training if given is None else tokenizer_fingerprint(given)
        return {
            "training text": _digest(training),
            "held-out text": _digest(held_out),
            "tokenizer": _digest([tokenizer, self.new_words, self.recipe.mined_words]),
        }

    @cached_property
    def surveys(self) -> list[TextSurvey]:
        return survey_texts(self.sources)

    def prepare(self) -> Corpus:
        folder = self.cache / f"corpus-v{CORPUS_VERSION}-{_digest(self.fingerprint)}"
        lock = FileLock(self.cache / f".{folder.name}.lock")
        corpus = self._open(folder)
        if corpus is not None:
            log.info(f"Reusing the prepared corpus in {folder}.")
        else:
            _ = self.surveys  # first, so that bad input leaves nothing behind
            self.cache.mkdir(parents=True, exist_ok=True)
            with lock:  # other runs wait here, then find the work done
                if self._open(folder) is None:
                    self._build(folder)
            corpus = self._read(folder)
        self.digests.remember()
        self._describe(corpus)
        return corpus

    def tokenizer(self) -> Any:
        """Trained or extended on training text alone."""
        tokenizer, mined = self.given_tokenizer, []
        if tokenizer is None or self.recipe.mined_words:
            budget = max(SAMPLE_CHARACTERS, SAMPLE_CHARACTERS_PER_TOKEN * (self.recipe.vocab_size or 0))
            trained = [survey for survey in self.surveys if survey.train]
            sample = [text for survey in trained for text in survey.sample(budget // len(trained))]
            if tokenizer is None:
                tokenizer = train_tokenizer(sample, *self.training)
            if self.recipe.mined_words:
                mined = mine_words(sample, tokenizer, self.recipe.mined_words)
        return with_words(tokenizer, self.new_words + mined) if self.adds_words else tokenizer

    @property
    def adds_words(self) -> bool:
        return bool(self.new_words or self.recipe.mined_words)

    def _saved_tokenizer(self, folder: Path) -> Any:
        is_as_given = self.given_tokenizer is not None and not self.adds_words
        return (
            self.given_tokenizer
            if is_as_given
            else load_tokenizer(folder / "tokenizer", self.recipe.objective)
        )

    def _build(self, folder: Path) -> None:
        draft, surveys = unfinished(folder), self.surveys
        try:
            if not (draft / "tokenizer").exists():
                shutil.rmtree(draft, ignore_errors=True)
                with atomic_folder(draft / "tokenizer") as place:
                    self.tokenizer().save_pretrained(place)
            tokenizer = self._saved_tokenizer(draft)
        except RecipeError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        id_type = "<u2" if id_count(tokenizer) <= 2**16 else "<u4"
        with CorpusWriter(draft, surveys, id_type) as writer:
            workers = self.recipe.preprocessing_num_workers or usable_cores()
            token_digest = writer.write(DocumentEncoder(tokenizer), workers)
        texts = [self._measure(draft, number, id_type, tokenizer) for number in range(len(surveys))]
        np.save(draft / "held_out_hashes.npy", held_out_hashes(surveys))
        facts = {"format_version": CORPUS_VERSION, "id_type": id_type, "token_digest": token_digest}
        write_json(draft / "corpus.json", facts | {"texts": texts})
        (draft / JOURNAL_FILE).unlink(missing_ok=True)
        publish(draft, folder)

    def _measure(self, draft: Path, number: int, id_type: str, tokenizer: Any) -> dict[str, Any]:
        survey, unknown = self.surveys[number], tokenizer.unk_token_id
        train, held_out = (TokenStore.open(store_folder(draft, number, side), id_type) for side in SIDES)
        counts = text_facts.count_tokens(train, id_count(tokenizer))
        if survey.train and counts.sum() == (0 if unknown is None else counts[unknown]):
            shutil.rmtree(draft, ignore_errors=True)
            raise RecipeError(
                f"No text was found in {survey.train.source.name} that the tokenizer knows. Use another "
                "tokenizer, or train one with --tokenizer_type bpe."
            )
        np.save(draft / str(number) / "token_counts.npy", counts)
        facts = text_facts.measure(train, held_out, unknown)
        is_deduplicated = self.entries[number].recipe.deduplicate
        left_out = {
            "Duplicate documents left out": survey.duplicates * is_deduplicated,
            "Training documents left out because they are also held out": survey.leaked,
            "Documents skipped because they gave no token": survey.kept - facts["documents"],
        }
        notes = [note for source in survey.sources for note in source.notes]
        return facts | {
            "duplicate_documents": survey.duplicates,
            "is_deduplicated": is_deduplicated,
            "documents_also_held_out": survey.leaked,
            "is_sample": survey.train is not None and survey.train.source.is_sample,
            "notes": notes + [f"{reason}: {times:,}." for reason, times in left_out.items() if times],
        }

    def _open(self, folder: Path) -> Corpus | None:
        """The cached corpus, unless it is absent or damaged."""
        try:
            return self._read(folder)
        except (OSError, ValueError, KeyError, EOFError):
            return None

    def _read(self, folder: Path) -> Corpus:
        facts = read_json(folder / "corpus.json")
        stores = [
            [TokenStore.open(store_folder(folder, number, side), facts["id_type"]) for side in SIDES]
            for number in range(len(self.entries))
        ]
        weights = [
            len(s[0].ids) if e.weight is None else e.weight for e, s in zip(self.entries, stores, strict=True)
        ]
        texts = [
            Text(
                entry.name,
                weights[number] / sum(weights),
                self.whole[number][0],
                stores[number][0],
                stores[number][1],
                np.load(folder / str(number) / "token_counts.npy"),
                facts["texts"][number],
            )
            for number, entry in enumerate(self.entries)
        ]
        totals = {key: sum(text.facts[key] for text in texts) for key in ("documents", "tokens")}
        return Corpus(folder, self._saved_tokenizer(folder), texts, facts | totals)

    def _describe(self, corpus: Corpus) -> None:
        for text, entry in zip(corpus.texts, self.entries, strict=True):
            name, percentage = f"{text.name}: " if text.name else "", entry.recipe.validation_split_percentage
            for note in text.facts["notes"]:
                log.info(name + note)
            training = "A sample of the training text" if text.facts["is_sample"] else "Training text"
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
            for trouble in text_facts.troubles(text.facts, self.given_tokenizer is not None):
                log.warning(name + trouble)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
